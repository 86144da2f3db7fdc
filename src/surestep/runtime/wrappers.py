"""Sees through DDP, `torch.compile` and Accelerate, so that names and checkpoints don't depend on them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from surestep._torch.modules import WRAPPER_ATTRIBUTES


def _inner_name(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    return next((name for name in WRAPPER_ATTRIBUTES if isinstance(getattr(module, name, None), nn.Module)), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while (name := _inner_name(module)) is not None:
        module = getattr(module, name)
    return module


def plain_name(root: nn.Module, name: str) -> str:
    """Return a dotted name under `root` as it would read without wrappers."""
    kept = []
    module = root
    for part in name.split("."):
        if not isinstance(module, nn.Module) or part != _inner_name(module):
            kept.append(part)
        module = getattr(module, part, None)  # type: ignore[assignment]
    return ".".join(kept)


def without_accelerate(wrapper: Any, attribute: str) -> Any:
    """Return the optimizer or scheduler inside Accelerate's wrapper."""
    while any(kind.__module__.startswith("accelerate.") for kind in type(wrapper).__mro__):
        wrapper = getattr(wrapper, attribute)
    return wrapper


def parameter_groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def trained_parameters(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]
