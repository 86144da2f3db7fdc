"""What single autograd nodes have kept of their forward."""

import functools
import inspect
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.features import Feature

_feature = Feature("reading the autograd graph")
MEAN = 1
SUM = 2
_TAKES_DATA = re.compile("[mM][mv]$|Conv|Embedding|Linear|Function|Index|Gather|Rnn")
_CROSS_ENTROPIES = ("NllLoss", "NllLoss2D")
_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(id).__code__


@functools.cache
def _kind(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name.rpartition(":")[2])


@functools.cache
@_feature
def require_saved_attributes() -> None:
    """Most nodes lack any given one of these, so a rename would raise nothing, and a loss would be misread."""
    kinds: Any = torch._C._functions
    _feature.require(kinds.NllLossBackward0, "_saved_reduction", "_raw_saved_target", "_raw_saved_weight")
    _feature.require(kinds.DivBackward0, "_saved_other", "_raw_saved_other")
    _feature.require(kinds.SumBackward1, "_saved_dim")


def kind_of(node: Any) -> str:
    """Return the operation's name, such as "Mean"."""
    return _kind(node.name())


@_feature
def inputs_of(node: Any) -> list[tuple[Any, Sequence[int]]]:
    """Return each input's node and shape. One that needs no gradient has neither."""
    return [(None, ()) if up is None else (up, _shape(up._input_metadata[index])) for up, index in node.next_functions]


def _shape(metadata: Any) -> Sequence[int]:
    return (0,) if metadata.is_nested_tensor else metadata.shape


def producer(tensor: Tensor) -> Any:
    """Return the node that made a tensor, past casts and DDP's marker."""
    node = tensor.grad_fn
    output = tensor.output_nr
    while node is not None and kind_of(node) in ("ToCopy", "_DDPSink"):
        node, output = node.next_functions[output]
    return node


def reduction_of(node: Any) -> int | None:
    """Return a loss function's reduction, or None for another operation."""
    return getattr(node, "_saved_reduction", None)


def _is_recomputed(node: Any, name: str) -> bool:
    """Reading such a tensor would run a checkpointed forward again."""
    unpack = getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None)
    return getattr(unpack, "__module__", None) == "torch.utils.checkpoint"


@_feature
def constant_of(node: Any) -> float | Tensor | None:
    """Return the second operand of a product or quotient, if it is one number. A tensor is not read."""
    with torch._C._DisableTorchDispatch():  # A dispatch mode cannot take the tensor that wraps a Python number.
        value = None if _is_recomputed(node, "other") else getattr(node, "_saved_other", None)
        if not isinstance(value, Tensor):
            return value
        if type(value) is not Tensor or value.numel() != 1 or value.is_complex() or value.is_meta:
            return None
        return float(value) if _wraps_a_number(value) else value.detach().reshape(())


def _wraps_a_number(value: Tensor) -> bool:
    """Only a Python number leaves the dtype of another scalar as it is."""
    narrow = torch.empty((), dtype=torch.float16 if value.is_floating_point() else torch.uint8, device="cpu")
    return value.is_cpu and value.dtype != narrow.dtype and torch.result_type(narrow, value) == narrow.dtype


def reduces_first_dimension(node: Any) -> bool:
    dims = getattr(node, "_saved_dim", None)
    return dims == 0 or (isinstance(dims, tuple) and 0 in dims)


def takes_data(node: Any) -> bool:
    """Whether this is a layer or a look-up, through which a batch enters."""
    return _TAKES_DATA.search(kind_of(node)) is not None


def saved_scalars(node: Any) -> list[Tensor]:
    """Return the single numbers that a compiled or custom function has kept, such as what it divided by."""
    if any(getattr(raw, "unpack_hook", None) is not None for raw in getattr(node, "_raw_saved_tensors", ())):
        return []
    saved = getattr(node, "saved_tensors", ())
    return [t for t in saved if t is not None and not t.dim() and t.is_floating_point() and not t.requires_grad]


def mean_cross_entropy(node: Any) -> Any:
    """Return the node of the mean cross-entropy that this node is, or None."""
    if node is not None and node.name() == "AddBackward0":
        # Label smoothing mixes in a second term over the same count. Python's own products are MulBackward0.
        terms = [term for term, _ in node.next_functions if term is not None and term.name() == "MulBackward1"]
        node = terms[0].next_functions[0][0] if len(terms) == 2 else None
    return node if node is not None and kind_of(node) in _CROSS_ENTROPIES and node._saved_reduction == MEAN else None


@_feature
def counted_targets(node: Any) -> tuple[Tensor, int] | None:
    """Return what a mean cross-entropy divided its sum by, and its number of targets; None under checkpointing."""
    if _is_recomputed(node, "target"):
        return None
    targets = node._saved_target
    total = node._saved_total_weight
    if total.dtype.itemsize >= 4 or node._saved_weight is not None:  # In 16 bits, a count is rounded.
        return total, targets.numel()
    return (targets != _ignored(node)).sum(), targets.numel()


def _ignored(node: Any) -> int:
    ignored = node._saved_ignore_index
    return ignored - 2**64 * (ignored >= 2**63)  # It comes back unsigned.


@_feature
def has_own_weighting(node: Any) -> bool:
    """Whether a checkpointed cross-entropy has class weights or an `ignore_index` of its own."""
    return _ignored(node) != -100 or _is_recomputed(node, "weight")


@_feature
def data_shape(node: Any) -> Sequence[int] | None:
    """Return the shape of the operand without a gradient that a product or quotient has kept, if it can be read."""
    name = "self" if node.next_functions[0][0] is None else "other"
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    with torch._C._DisableTorchDispatch():
        return getattr(getattr(node, f"_saved_{name}", None), "shape", None)


@_feature
def saved(node: Any, name: str) -> Any:
    """A saved tensor comes back with its own place in the graph."""
    return getattr(node, f"_saved_{name}")


@_feature
def results_of(node: Any) -> list[Any]:
    """Return the `shape`, `dtype` and `device` of each result of the node's operation."""
    return node._input_metadata


@functools.cache
def _tensor_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_packed(node: Any) -> bool:
    """Whether reading a saved tensor runs a hook, which under checkpointing repeats the forward."""
    kind: type = type(node)
    slots = (getattr(node, name) for name in _tensor_slots(kind))
    items = (item for slot in slots for item in (slot if isinstance(slot, tuple) else [slot]))
    return any(getattr(item, "unpack_hook", None) for item in items)


def uses_own_statistics(node: Any) -> bool:
    """Whether this is an InstanceNorm, or a BatchNorm in training mode."""
    return "BatchNorm" in node.name() and saved(node, "training")


def layout_of(node: Any) -> Hashable:
    """Return what says along which dimensions the operation works."""
    indices = getattr(node, "_saved_indices", ()) if kind_of(node) == "Index" and not is_packed(node) else ()
    dims = getattr(node, "_saved_dim", getattr(node, "_saved_dims", None))
    return dims, uses_own_statistics(node), *(index is None for index in indices)


def is_once_differentiable(node: Any) -> bool:
    """Whether this is `torch.compile`'s node, or that of a custom function which says so."""
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    unwrapped = backward and inspect.unwrap(backward, stop=_is_marked_once)
    return kind_of(node) == "CompiledFunction" or _is_marked_once(unwrapped)


def _is_marked_once(function: Any) -> bool:
    return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE


@_feature
def ends_parallel_step(node: Any) -> bool:
    """Whether any backward pass through this node frees FSDP2's weights, or is recorded as DDP's static graph."""
    kind = kind_of(node)
    return kind == "RegisterPostBackwardFunction" or (kind == "_DDPSink" and node.ddp_weakref().static_graph)
