"""Compiles loops, with a disk cache whose faults cost nothing but time."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher

# NumPy's error model lets division vectorise. Full fastmath is out: it assumes that there is no NaN.
_SETTINGS = {"nopython": True, "nogil": True, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}
# Numba notices changes to a function's own file alone, but a loop includes code from the others.
_SOURCES = max(path.stat().st_mtime_ns for path in Path(__file__).parents[1].rglob("*.py"))


class _Cache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's own key holds what a closure captures, which differs in each process. Its name stands for that."""
        return signature, codegen.magic_tuple(), _SOURCES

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


def compiled(variant: str = "", **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`variant` tells closures of the same code apart."""
    return functools.partial(_compile, _SETTINGS | options, variant)


def inlined(function: Callable[..., Any]) -> Any:
    """For a part of a loop, which is cached with that loop."""
    return _Dispatcher(function, targetoptions=_SETTINGS | {"forceinline": True, "no_cpython_wrapper": True})


def _compile(settings: dict[str, Any], variant: str, function: Callable[..., Any]) -> Any:
    function.__qualname__ += variant and f"_{variant}"
    dispatcher = _Dispatcher(function, targetoptions=dict(settings))
    dispatcher.enable_caching()
    return dispatcher
