"""The optimizers and schedulers that surestep is compared or tried with."""

import importlib
import importlib.util
import sys
import types


def timm_module(name: str) -> types.ModuleType:
    """Return a module such as "optim.adan" without running timm's `__init__`, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("timm is missing: install it with `pip install --no-deps timm`")
    folder, module = name.split(".")
    package = types.ModuleType(f"_timm_{folder}")
    package.__path__ = [f"{spec.submodule_search_locations[0]}/{folder}"]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{module}")


def timm_adan() -> type:
    return timm_module("optim.adan").Adan
