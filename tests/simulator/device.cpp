// Gives torch a "cuda" device whose memory is the host's: an allocator, a device guard, generators and hooks.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

using namespace c10;

namespace simulator {

Settings settings;
static thread_local DeviceIndex current = 0;  // As in CUDA, a new thread starts on GPU 0.

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }

void touch(DeviceIndex index, const char* what) {
  if (settings.own_device >= 0 && index != settings.own_device) settings.on_trespass(index, what);
}

// There is one stream on each device, and all work is done by the time that it has been queued.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(index_of(device) < DEVICES, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, Device(kCUDA, index_of(device))); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// New memory reads as NaN, so that a read before the first write shows.
static DataPtr poisoned(size_t size, DeviceIndex index) {
  void* memory = nullptr;
  if (size) {
    touch(index, "an allocation");
    TORCH_CHECK_WITH(OutOfMemoryError, !posix_memalign(&memory, 512, size), "CUDA out of memory.");
    std::memset(memory, 0xFF, size);
  }
  return {memory, memory, &std::free, Device(kCUDA, index)};
}

struct HostMemory : Allocator {
  DataPtr allocate(size_t size) override { return poisoned(size, current); }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

// Ordinary memory, of which it is known that it was asked for as pinned.
struct PinnedMemory : HostMemory {
  static inline std::mutex lock;
  static inline auto* blocks = new std::set<const void*>();

  DataPtr allocate(size_t size) override {
    void* memory = std::aligned_alloc(512, (size / 512 + 1) * 512);
    std::lock_guard guard(lock);
    blocks->insert(memory);
    return {memory, memory, &release, Device(kCPU)};
  }
  static void release(void* memory) {
    std::lock_guard guard(lock);
    blocks->erase(memory);
    std::free(memory);
  }
  static bool holds(const void* memory) {
    std::lock_guard guard(lock);
    return blocks->count(memory);
  }
};

Allocator* allocator() {
  static auto* instance = new HostMemory();
  return instance;
}

DeviceGenerator::DeviceGenerator(DeviceIndex index)
    : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)), host(at::detail::createCPUGenerator()) {}

const at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = [] {
    auto* made = new std::vector<at::Generator>();
    for (DeviceIndex each = 0; each < DEVICES; each++) made->push_back(at::make_generator<DeviceGenerator>(each));
    return made;
  }();
  return generators->at(index < 0 ? current : index);
}

}  // namespace simulator

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return simulator::current; }
  DeviceIndex getCurrentDevice() const override { return simulator::current; }
  DeviceIndex deviceCount() const override { return simulator::DEVICES; }
  int getNumGPUs() const override { return simulator::DEVICES; }
  bool isPinnedPtr(const void* memory) const override { return simulator::PinnedMemory::holds(memory); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* instance = new simulator::PinnedMemory();
    return instance;
  }
  Allocator* getCUDADeviceAllocator() const override { return simulator::allocator(); }
  void deviceSynchronize(DeviceIndex) const override {}
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return simulator::default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<simulator::DeviceGenerator>(index);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {

void install_device() {
  impl::registerDeviceGuard(kCUDA, new simulator::Guard());
  SetAllocator(kCUDA, simulator::allocator());
}

simulator::Settings* get_settings() { return &simulator::settings; }
int get_device() { return simulator::current; }
void set_device(int index) { simulator::current = index; }

// Python has no way to the default generators, so it makes its own draw from the same streams.
void share_default_stream(simulator::DeviceGenerator* generator) {
  generator->host = simulator::default_generator(generator->device().index()).get<simulator::DeviceGenerator>()->host;
}

// FSDP2 frees and refills its parameters this way, and torch's CPU build has no such function for CUDA.
void resize_storage(StorageImpl* storage, size_t size) {
  DataPtr memory = simulator::poisoned(size, storage->device().index());
  if (size && storage->data()) std::memcpy(memory.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
}
}
