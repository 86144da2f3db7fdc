"""Fills a rank's stages from safetensors."""

import contextlib
import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.tensors import is_dtensor
from surestep.checkpoint.pretrained import find, readers_of
from surestep.loss.labels import pretrained_model
from surestep.runtime.text import listing, warn
from surestep.runtime.wrappers import unwrapped
from surestep.steps.pipeline.model_stage import ModelStage
from surestep.steps.pipeline.split import WHOLE_NAMES, names_of_each


def load_weights(
    stages: nn.Module | Sequence[nn.Module], path: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> None:
    """Fill this rank's stages, or any module, from safetensors. Only their own tensors are read.

    Tensors on the meta device become real ones of the same dtype, and a Hugging Face model's unsaved buffers, such as
    its rotary frequencies, are computed. If a tensor is missing or does not fit, nothing changes.

    Args:
        stages: A module or a list of them, as `split_model` returned them.
        path: A safetensors file, the index of several, or their folder, with the whole model's names.
        device: Where the stages go. Default: tensors stay where they are, and meta ones go to the CPU.
    """
    modules: list[Any] = list(stages) if isinstance(stages, list | tuple) else [stages]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError(f"stages must be a module, or a list of modules, not {stages!r}.")
    modules = list(map(unwrapped, modules))
    if any(is_dtensor(param) for module in modules for param in module.parameters()):
        raise ValueError("These stages are sharded already. Load the weights first, and then call fully_shard.")
    target = torch.device("cpu" if device is None else device)
    path = Path(path).expanduser()
    if target.type == "meta":
        raise ValueError("The meta device holds no values. Give the device to train on.")
    whole = modules[0].whole if isinstance(modules[0], ModelStage) else modules[0]
    pretrained = whole if pretrained_model(whole) is whole else None
    with contextlib.ExitStack() as open_files, torch.device("cpu"), torch.no_grad():
        values = _saved_values(modules, path, pretrained, open_files)
        values |= _unsaved_buffers(modules, values, pretrained)
        for tensor, value in values.items():
            if tensor.is_meta:
                _become(tensor, value.to(target, tensor.dtype, copy=True))
            else:
                tensor.copy_(value)
    for module in modules if device is not None else ():
        module.to(target)


def _become(tensor: Tensor, value: Tensor) -> None:
    """Give a meta tensor real values. The object stays the same, so ties hold, and so does an optimizer that has it."""
    real = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _saved_values(
    modules: Sequence[nn.Module], path: Path, pretrained: Any, open_files: contextlib.ExitStack
) -> dict[Tensor, Tensor]:
    """Read and check the saved value of each of the modules' tensors."""
    all_names: dict[str, list[str]] = {}
    own: dict[str, Tensor] = {}
    for module in modules:
        all_names |= names_of_each(module) | getattr(module, WHOLE_NAMES, {})
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and own.setdefault(name, tensor) is not tensor:
                raise ValueError(f"Two of the stages have a tensor named {name}. Keep the whole model's names.")
    wanted = {alias for name in own for alias in all_names[name]}
    found = find(readers_of(path, open_files), wanted, all_names, pretrained)
    copies = {name: [found.tensors[each] for each in all_names[name] if each in found.tensors] for name in own}
    if missing := [name for name, values in copies.items() if not values]:
        others = f" It has {listing(found.unused)}, which the model has not." if found.unused else ""
        raise ValueError(f"{path} lacks {listing(missing)}.{others} Give the weights of this model.")
    for name, (value, *again) in copies.items():
        if value.shape != own[name].shape:
            raise ValueError(
                f"{name} has the shape {list(value.shape)} in {path}, and {list(own[name].shape)} in the model. Build "
                "the model from the config that goes with these weights."
            )
        if _is_quantized(value) and not _is_quantized(own[name]):
            raise ValueError(f"{name} is quantized to {value.dtype} in {path}. Give weights of 16 bits or more.")
        if not all(torch.equal(value, other) for other in again):
            raise ValueError(f"The model ties {listing(all_names[name])}, but they differ in {path}. Untie them.")
    # Older files hold masks and frequencies too, which are computed today.
    if unused := [name for name in found.unused if name.endswith(".weight")]:
        warn(f"{path} holds weights that the model has no place for: {listing(unused)}.")
    return {own[name]: values[0] for name, values in copies.items()}


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def _unsaved_buffers(
    modules: Iterable[nn.Module], saved: Mapping[Tensor, Tensor], pretrained: Any
) -> dict[Tensor, Tensor]:
    """Compute the values of the meta buffers that no file holds."""
    empty = {b: name for module in modules for name, b in module.named_buffers() if b.is_meta and b not in saved}
    computed = _built_without_weights(pretrained) if empty and pretrained is not None else {}
    if unknown := [name for name in empty.values() if name not in computed]:
        raise ValueError(
            f"No file holds the buffers {listing(unknown)}, and they are on the meta device. Create them with "
            'device="cpu" in the constructor.'
        )
    return {buffer: computed[name] for buffer, name in empty.items()}


def _built_without_weights(pretrained: Any) -> dict[str, Tensor]:
    """Return the buffers that the model's constructor computes. Its weights go to the meta device untouched."""

    def to_meta(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        return None if param is None or param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        built = type(pretrained)(copy.deepcopy(pretrained.config))
    return {name: buffer for name, buffer in built.named_buffers(remove_duplicate=False) if not buffer.is_meta}
