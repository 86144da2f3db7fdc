"""A PyTorch training step that cannot silently go wrong."""

import importlib.util
from typing import TYPE_CHECKING, Any

import surestep.runtime.process  # noqa: F401

if TYPE_CHECKING:
    from surestep._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Load the public names on first use, so that the command can answer without torch."""
        if (
            name.isidentifier()
            and not name.startswith("__")
            and importlib.util.find_spec(f"surestep.{name}") is not None
        ):
            return importlib.import_module(f"surestep.{name}")
        api = importlib.import_module("surestep._api")
        globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'surestep' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
