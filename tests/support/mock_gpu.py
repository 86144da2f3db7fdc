"""A Triton driver without a GPU: kernels take their real path from arguments to machine code, and then do not run."""

import contextlib
import types
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel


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
        def keep(kernel, *args, **kwargs):  # Triton 3.6's own hook fails on a kernel that takes a function.
            build(kernel, *args, **kwargs)
            self.compiled.append(kernel)

        build = CompiledKernel.__init__
        before = triton.runtime.driver._active
        triton.runtime.driver.set_active(self)
        try:
            with mock.patch.object(CompiledKernel, "__init__", keep):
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
