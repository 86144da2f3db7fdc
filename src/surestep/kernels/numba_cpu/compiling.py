"""Compiles loops, with a disk cache whose faults cost nothing but time."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling an empty or damaged file can raise anything.
            return self._start_over()

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # The index is written first, and may now point at another signature's file.
            self._start_over()

    def _start_over(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()


class _Dispatcher(CPUDispatcher):
    def enable_caching(self) -> None:
        with contextlib.suppress(RuntimeError):  # No cache folder is writable.
            self._cache = _Cache(self.py_func)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    # NumPy's error model lets division vectorise. Full fastmath is out: it assumes that there is no NaN.
    settings = {"nopython": True, "nogil": True, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}
    return functools.partial(_compile, settings | options)


def _compile(settings: dict[str, Any], function: Callable[..., Any]) -> Any:
    dispatcher = _Dispatcher(function, targetoptions=dict(settings))
    dispatcher.enable_caching()
    return dispatcher
