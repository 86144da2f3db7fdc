"""Refuses an assignment that would have no effect, such as `step.max_grad_norm = 2`."""

import inspect
from typing import Any

from surestep.guard.options import GuardOptions


class FixedOptions:
    """Options are read once, by the constructor. One that can be set later is a property."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name[:1] != "_" and not hasattr(type(self), name):
            self._check_assignment(name, value)
        object.__setattr__(self, name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        own = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("surestep."))
        is_option = name in GuardOptions._fields or name in inspect.signature(own.__init__).parameters  # type: ignore[misc]
        if own is not type(self) and (not is_option or self._is_being_built()):
            return  # A subclass keeps attributes of its own.
        if is_option:
            raise AttributeError(
                f"{name} cannot be changed once the {own.__name__} is built. Build another one with it, and carry "
                "the run over with state_dict() and load_state_dict(), or with a checkpoint."
            )
        raise AttributeError(
            f"{own.__name__} has no attribute {name!r}, so setting it would have no effect. Options go to the "
            "constructor. For attributes of your own, write a subclass."
        )

    def _is_being_built(self) -> bool:
        frame = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code.co_name == "__init__" and code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is self:
                return True
            frame = frame.f_back
        return False
