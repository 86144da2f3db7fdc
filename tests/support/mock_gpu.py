"""A Triton driver without a GPU: kernels take their real path from arguments to machine code, and then do not run."""

import contextlib
import types

import triton
from triton.backends.compiler import GPUTarget


class MockDriver:
    """Keeps each kernel that Triton compiles, and each launch's name and program count."""

    def __init__(self, architecture):
        self.architecture, self.compiled, self.launches = architecture, [], []
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (None, object(), 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )

    @contextlib.contextmanager
    def active(self):
        def keep(*, key, fn, **_):
            self.compiled.append(fn.jit_function.device_caches[self][0][key])

        before = triton.runtime.driver._active
        triton.runtime.driver.set_active(self)
        try:
            with triton.knobs.runtime.scope():
                triton.knobs.runtime.jit_post_compile_hook = keep
                yield self
        finally:
            triton.runtime.driver.set_active(before)

    def get_current_device(self):
        return self  # Triton keeps its kernels per device, so no other driver gets these.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def launcher_cls(self, source, metadata):
        return lambda programs, *_: self.launches.append((metadata.name, programs))
