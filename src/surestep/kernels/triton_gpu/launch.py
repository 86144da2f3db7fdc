"""Launches kernels that are compiled once per dtype, whatever the values of their arguments."""

import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Each operation rounds once and keeps subnormal numbers, as in the other backends. Memory is the limit anyway.
_EXACT = {"enable_fp_fusion": False} | ({} if torch.version.hip else {"enable_reflect_ftz": False})

# The interpreter keeps the running program's index in a global.
_interpreter_in_use = threading.Lock()


class Kernel:
    """Decorates a kernel whose arguments are all annotated `tl.int64`, `tl.float64` or `tl.constexpr`.

    Triton would otherwise round floats to float32, and compile again for integers that are 1, divisible by 16 or
    wider than 32 bits. Tensors travel as addresses, so the caller keeps them alive until the launch is queued. No
    argument may be called `params`, `options` or `backend`: Triton's generated binder uses those names.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = inspect.get_annotations(function)
        del kinds["return"]
        values = {name: kind for name, kind in kinds.items() if kind is not triton.language.constexpr}
        self._zeros = [0.0 if kind.is_floating() else 0 for kind in values.values()]
        self._jitted = triton.jit(function, do_not_specialize=list(values))

    def __call__(self, device: torch.device, programs: int, *args: float, **constants: Any) -> None:
        """Queue the kernel on the device's current stream."""
        with contextlib.ExitStack() as stack:
            if INTERPRETED:
                stack.enter_context(_interpreter_in_use)
                stack.enter_context(np.errstate(all="ignore"))
            elif device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            self._jitted[(programs,)](*args, **constants, **_EXACT)

    def load(self, device: torch.device, **constants: Any) -> None:
        """Compile the kernel and its launcher and load them, or raise. No program runs."""
        self(device, 0, *self._zeros, **constants)
