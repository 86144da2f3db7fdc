// What the simulated device offers its operators.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

namespace simulator {

constexpr int DEVICES = 4;

// `native.py` has the same fields, and sets them.
struct Settings {
  void (*on_wait)(const char* what) = nullptr;
  void (*on_trespass)(int index, const char* what) = nullptr;
  int own_device = -1;
  bool refuses_waits = false;
  bool refuses_float64 = false;
};

extern Settings settings;

// A CUDA generator that draws from a CPU generator of its own.
struct DeviceGenerator : c10::GeneratorImpl {
  at::Generator host;

  explicit DeviceGenerator(c10::DeviceIndex index);
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

c10::Allocator* allocator();
const at::Generator& default_generator(c10::DeviceIndex index);
c10::DeviceIndex index_of(c10::Device device);
void touch(c10::DeviceIndex index, const char* what);

}  // namespace simulator
