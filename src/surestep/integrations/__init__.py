"""Adapters to other frameworks. Each is imported by name, since the frameworks are optional."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
