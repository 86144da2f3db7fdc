"""A Triton driver without a GPU: kernels take their real path from arguments to machine code, and then do not run."""

import types

import triton
from triton.backends.compiler import GPUTarget


class MockDriver:
    """Keeps each kernel that Triton compiles and loads, and each launch."""

    def __init__(self):
        self.architecture, self.loaded, self.launches = 0, [], []
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )
        triton.runtime.driver.set_active(self)
        triton.knobs.runtime.jit_post_compile_hook = self._compiled

    def _compiled(self, *, key, fn, **_):
        self.loaded.append(fn.jit_function.device_caches[self.architecture][0][key])

    def get_current_device(self):
        return self.architecture  # Triton keeps its kernels per device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def launcher_cls(self, source, metadata):
        return lambda programs, *rest: self.launches.append((metadata.name, programs, rest))
