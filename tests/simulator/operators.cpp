// Gives each CPU kernel a CUDA twin, which checks its arguments as CUDA would, and runs it on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

using namespace c10;
using at::Tensor;

namespace simulator {

using Names = std::set<std::string>;

// These read no element, so the CPU's kernel takes CUDA tensors as they are.
static const Names ON_METADATA = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "resize_", "set_",
    "_indices", "_values", "indices", "values", "_nnz", "_coalesced_", "is_coalesced", "sparse_dim", "dense_dim",
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "sparse_resize_",
    "sparse_resize_and_clear_", "resize_as_sparse_", "copy_sparse_to_sparse_"};
// On CUDA, these make the host wait: for a value, for the size of their result, or for an error code.
static const Names WAITING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "bincount", "repeat_interleave", "_linalg_svd", "_linalg_eigh", "linalg_eig", "_coalesce",
    "_to_sparse"};
// Like pointwise operators, these take a CPU tensor of no dimensions beside CUDA tensors.
static Names TAKING_SCALARS = {"fill", "masked_fill", "where", "index_fill", "_index_put_impl", "_fused_adam",
                               "_fused_adamw", "_fused_sgd", "_fused_adagrad"};

static std::string name_of(const OperatorName& name) { return name.name.substr(name.name.find("::") + 2); }
static std::string family_of(std::string name) { return name.substr(0, name.find_last_not_of('_') + 1); }

static void wait_for_device(const std::string& what) {
  TORCH_CHECK(!settings.refuses_waits, "called a synchronizing CUDA operation: ", what);
  if (settings.on_wait) settings.on_wait(what.c_str());
}

static void check_dtype(const Tensor& tensor, const std::string& what) {
  bool is_wide = tensor.scalar_type() == kDouble || tensor.scalar_type() == kComplexDouble;
  TORCH_CHECK_TYPE(!(is_wide && settings.refuses_float64), "This device has no float64, which ", what, " needs.");
}

static void release(void* owner) { delete static_cast<Storage*>(owner); }

static Storage alias(const Storage& storage, Device device) {
  DataPtr memory(const_cast<void*>(storage.data()), new Storage(storage), release, device);
  return Storage({}, storage.nbytes(), std::move(memory), device.is_cpu() ? GetCPUAllocator() : allocator(), true);
}

// Return a tensor on this device that shares the memory.
static Tensor view_on(const Tensor& tensor, Device device) {
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_with_dims_and_tensors(
        tensor.sparse_dim(), tensor.dense_dim(), tensor.sizes(), view_on(tensor._indices(), device),
        view_on(tensor._values(), device), tensor.options().device(device), tensor.is_coalesced());
  }
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor view = at::detail::make_tensor<TensorImpl>(alias(tensor.storage(), device), keys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// A kernel may have resized its output.
static void follow(const Tensor& tensor, const Tensor& host) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (tensor.is_sparse()) {
    impl->shallow_copy_from(view_on(host, tensor.device()).getIntrusivePtr());
    return;
  }
  if (tensor.storage().data() != host.storage().data()) {
    impl->set_storage_keep_dtype(alias(host.storage(), tensor.device()));
  }
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
    impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
}

template <typename Function>
static IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

static at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<DeviceGenerator>()->host;
}

// Lends the CPU's default generator a device's state, for a kernel that cannot be given another.
struct LentGenerator {
  at::Generator lender;
  at::Generator cpu = at::detail::getDefaultCPUGenerator();

  explicit LentGenerator(DeviceIndex index) : lender(host_generator(default_generator(index))) { swap(); }
  ~LentGenerator() { swap(); }
  void swap() {
    Tensor state = cpu.get_state();
    cpu.set_state(lender.get_state());
    lender.set_state(state);
  }
};

class Twin : public OperatorKernel {
 public:
  Twin(const OperatorHandle& op, DispatchKey host_key)
      : name_(name_of(op.operator_name())),
        host_key_(host_key),
        on_metadata_(ON_METADATA.count(name_)),
        waits_(WAITING.count(name_)),
        takes_scalars_(TAKING_SCALARS.count(family_of(name_))),
        copies_(name_ == "copy_"),
        indexes_(name_ == "index" || name_ == "_index_put_impl_"),
        draws_(op.hasTag(at::Tag::nondeterministic_seeded)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const FunctionSchema& schema = op.schema();
    size_t first = stack->size() - schema.arguments().size();
    ArrayRef<IValue> arguments(stack->data() + first, schema.arguments().size());
    Device device = device_of(arguments);
    touch(device.index(), name_.c_str());
    DeviceGuard guard(device);
    if (on_metadata_ || (name_ == "empty" && host_key_ == DispatchKey::SparseCPU)) {
      op.callBoxedForDispatchKey(host_key_, *stack);
      return;
    }
    if (copies_) {
      check_copy(arguments);
    } else {
      check_devices(schema, arguments, device);
    }
    // What follows is the inside of a kernel, which no mode, transform or autograd sees.
    impl::ExcludeDispatchKeyGuard inside(
        autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks |
        DispatchKeySet({DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode}));
    run_on_host(op, stack, first, device);
  }

 private:
  static Device device_of(ArrayRef<IValue> arguments) {
    std::optional<Device> found;
    for (const IValue& argument : arguments) {
      if (!found && argument.isDevice() && argument.toDevice().is_cuda()) found = argument.toDevice();
      map_tensors(argument, [&](const Tensor& tensor) {
        if (!found && tensor.is_cuda()) found = tensor.device();
        return tensor;
      });
    }
    return Device(kCUDA, index_of(found.value_or(Device(kCUDA))));
  }

  static void check_copy(ArrayRef<IValue> arguments) {
    const Tensor& to = arguments[0].toTensor();
    const Tensor& from = arguments[1].toTensor();
    if (from.is_cuda()) touch(from.device().index(), "copy_");
    check_dtype(to, "copy_");
    check_dtype(from, "copy_");
    // The result of a collective is the host's view of device memory, and DDP copies its gradients from there.
    bool is_from_device = from.is_cuda() || (from.has_storage() && from.storage().data_ptr().get_deleter() == release);
    if (to.is_cuda() != is_from_device && !arguments[2].toBool() && to.numel()) {
      wait_for_device(to.is_cuda() ? "upload" : "download");
    }
  }

  void check_devices(const FunctionSchema& schema, ArrayRef<IValue> arguments, Device device) const {
    bool waits = waits_;
    for (size_t i = 0; i < arguments.size(); i++) {
      const AliasInfo* alias = schema.arguments()[i].alias_info();
      bool is_index = indexes_ && i == 1;
      map_tensors(arguments[i], [&](const Tensor& tensor) {
        bool is_scalar = takes_scalars_ && !tensor.dim() && !(alias && alias->isWrite());
        bool is_left_out = name_ == "cat" && tensor.dim() == 1 && !tensor.numel();
        TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (is_scalar || is_index || is_left_out)),
                    "Expected all tensors to be on the same device, but ", name_, " got ", device, " and ",
                    tensor.device());
        waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
        return tensor;
      });
    }
    if (waits) wait_for_device(name_);
  }

  void run_on_host(const OperatorHandle& op, Stack* stack, size_t first, Device device) const {
    std::vector<std::pair<Tensor, Tensor>> written;
    bool has_generator = false;
    for (size_t i = first; i < stack->size(); i++) {
      IValue& value = (*stack)[i];
      const Argument& argument = op.schema().arguments()[i - first];
      if (value.isDevice()) {
        value = Device(kCPU);
      } else if (draws_ && argument.name() == "generator") {
        value = host_generator(value.isNone() ? default_generator(device.index()) : value.toGenerator());
        has_generator = true;
      } else {
        value = map_tensors(value, [&](const Tensor& tensor) {
          Tensor host = tensor.is_cuda() ? view_on(tensor, kCPU) : tensor;
          if (argument.alias_info() && argument.alias_info()->isWrite()) written.emplace_back(tensor, host);
          return host;
        });
      }
    }
    std::optional<LentGenerator> lent;
    if (draws_ && !has_generator) lent.emplace(device.index());
    op.callBoxed(stack);
    for (const auto& [tensor, host] : written) {
      if (tensor.is_cuda()) follow(tensor, host);
    }
    for (size_t i = first; i < stack->size(); i++) {
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
        for (const auto& [tensor, host] : written) {
          if (host.is_same(result)) return tensor;
        }
        check_dtype(result, name_);
        return view_on(result, device);
      });
    }
  }

  std::string name_;
  DispatchKey host_key_;
  bool on_metadata_, waits_, takes_scalars_, copies_, indexes_, draws_;
};

static void add_twins(DispatchKey host_key, DispatchKey key) {
  Dispatcher& dispatcher = Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    // Copying has one kernel for all dense tensors, which would look for CUDA's loop.
    if (op && name.getNamespace() == "aten" &&
        (op->hasKernelForDispatchKey(host_key) || toString(name) == "aten::copy_")) {
      auto twin = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Twin>(*op, host_key));
      library->impl(toString(name).c_str(), std::move(twin));
    }
  }
}

}  // namespace simulator

extern "C" {

void install_operators() {
  Dispatcher& dispatcher = Dispatcher::singleton();
  for (const OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && op->hasTag(at::Tag::pointwise)) {
      simulator::TAKING_SCALARS.insert(simulator::family_of(simulator::name_of(name)));
    }
  }
  simulator::add_twins(DispatchKey::CPU, DispatchKey::CUDA);
  simulator::add_twins(DispatchKey::SparseCPU, DispatchKey::SparseCUDA);
}

// Make `view`, a CPU tensor of the same dtype, show a CUDA tensor's memory.
void show_on_host(TensorImpl* view, TensorImpl* tensor) {
  view->set_storage_keep_dtype(simulator::alias(tensor->storage(), kCPU));
  view->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
}
}
