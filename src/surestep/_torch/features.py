"""Turns a private name that torch has moved into an error that names the feature which needed it.

No file here looks such a name up while `surestep` is imported, so all other features go on working.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnsupportedTorch(RuntimeError):
    """The installed torch has changed something that a feature relies on."""


class Feature:
    """A decorator for the functions that use a feature's private names. They must not be generators."""

    def __init__(self, name: str, *, calls_hooks: bool = False) -> None:
        """With `calls_hooks`, a call with the wrong arguments may be the user's mistake."""
        self._name = name
        self._signs = (AttributeError, ImportError) if calls_hooks else (AttributeError, ImportError, TypeError)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except self._signs as error:
                if _is_change_in_torch(error):
                    raise self._unsupported(str(error)) from error
                raise

        return call

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """For the imports of a file that is loaded when the feature is first used."""
        try:
            yield
        except ImportError as error:
            if _is_change_in_torch(error):
                raise self._unsupported(str(error)) from error
            raise

    def require(self, owner: type, *names: str) -> None:
        """For names whose loss would raise nothing: methods that we override, and attributes that appear late."""
        for name in names:
            if not (hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in owner.__mro__)):
                raise self._unsupported(f"{owner.__name__} has no {name}")

    def _unsupported(self, reason: str) -> UnsupportedTorch:
        return UnsupportedTorch(
            f"surestep cannot support {self._name} on torch {torch.__version__}, which has changed a private API "
            f"({reason}). Upgrade surestep, or install a torch that its docs/limits.md lists as tested."
        )


def _is_change_in_torch(error: Exception) -> bool:
    """Whether this folder's own code asked torch for what it lacks. An error in a user's hook is left as it is."""
    if isinstance(error, ImportError):
        return _belongs_to_torch(error.name)
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    asker = next(code for code in reversed(frames) if code.co_name != "__getattr__")
    if Path(asker.co_filename).parent != Path(__file__).parent or asker.co_filename == __file__:
        return False
    if not isinstance(error, AttributeError):
        return "argument" in str(error)
    owner = error.obj
    if inspect.ismodule(owner):
        return _belongs_to_torch(owner.__name__)
    kind = owner if isinstance(owner, type) else type(owner)
    return any(_belongs_to_torch(base.__module__) for base in kind.__mro__)


def _belongs_to_torch(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "torch"
