"""The optimizers that surestep is compared with."""

import importlib
import importlib.util
import sys
import types


def timm_adan() -> type:
    """Return timm's Adan without running timm's `__init__`, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("timm is missing: install it with `pip install --no-deps timm`")
    package = types.ModuleType("_timm_optim")
    package.__path__ = [f"{spec.submodule_search_locations[0]}/optim"]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module("_timm_optim.adan").Adan
