"""What a run needs to know of the user's data: its components, its length, and whether two batches are the same."""

import contextlib
import inspect
import numbers
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, Sampler

from surestep.checkpoint.frozen import fingerprint
from surestep.runtime.trees import reachable, tensors_in

_KINDS = (DataLoader, Dataset, Sampler)
_VALUES = (Tensor, np.ndarray, str, bytes, numbers.Number)
_SAMPLED = 256


def components_of(data: Any) -> list[Any]:
    """Return the data and the loaders, samplers and data sets inside it, at any depth."""
    # Checkpoints list the generators in this order.
    usual = [data, *(getattr(data, name, None) for name in ("sampler", "batch_sampler", "dataset"))]
    usual.append(getattr(usual[2], "sampler", None))
    return list(reachable([component for component in usual if component is not None], _components_in))


def _components_in(component: Any) -> Iterator[Any]:
    for value in _attributes(component):
        is_list_of_components = isinstance(value, list | tuple) and value and _is_component(value[0])
        yield from filter(_is_component, value if is_list_of_components else [value])


def _attributes(component: Any) -> list[Any]:
    try:
        return list(vars(component).values())
    except TypeError:  # A list, a tensor or a generator has none.
        return []


def _is_component(value: Any) -> bool:
    return isinstance(value, _KINDS) or hasattr(type(value), "set_epoch")


def takes_epoch(component: Any) -> bool:
    """Whether `set_epoch(epoch)` can be called. One that needs further arguments is the user's to call."""
    try:
        inspect.signature(component.set_epoch).bind(0)
    except (AttributeError, TypeError):
        return False
    return True


def has_state(data: Any) -> bool:
    """Whether the data can save and load its own position.

    Accelerate's loaders have the methods, but their state loses the order and the end of an epoch.
    """
    has_methods = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
    return has_methods and not hasattr(data, "use_stateful_dataloader")


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader of an iterable data set.
        return None


def batch_checksum(batch: Any) -> int:
    return zlib.crc32(ascii(list(map(_checksum, tensors_in(batch, _VALUES)))).encode())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _checksum(item: Any) -> Any:
    if isinstance(item, Tensor):
        return fingerprint(item) if _is_dense(item) else None
    if isinstance(item, np.ndarray):
        return None if item.dtype.hasobject else zlib.crc32(item.tobytes())
    return item


def sample_of(batch: Any) -> list[Any]:
    """Copy a few of a batch's values for a later checksum, without waiting for a device."""
    return list(map(_sample, tensors_in(batch, _VALUES)))


def _sample(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.flat[:: item.size // _SAMPLED | 1].copy()
    if not isinstance(item, Tensor):
        return item
    is_plain = type(item) is Tensor and _is_dense(item)
    # An odd stride seldom meets only the padding of a batch.
    return item.detach().reshape(-1)[:: item.numel() // _SAMPLED | 1].clone() if is_plain else None


def samplers_on_their_device() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which torch's samplers work under any default device."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else _DrawingOnTheGeneratorsDevice()


class _DrawingOnTheGeneratorsDevice(TorchFunctionMode):
    """Moves random draws to their generator's device.

    torch's samplers pass a CPU generator and no device, which fails when the default device is a GPU.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        if isinstance(generator, torch.Generator) and "device" not in kwargs:
            if function in (torch.randperm, torch.randint):
                kwargs = {**kwargs, "device": generator.device}
            elif function in (Tensor.random_, torch.multinomial) and args[0].device.type != generator.device.type:
                args = (args[0].to(generator.device), *args[1:])
        return function(*args, **kwargs)
