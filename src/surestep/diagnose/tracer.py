"""Follows non-finite values through a forward and backward pass, back to the operation that made them."""

import bisect
import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep._torch.autograd import next_node_number, running_node
from surestep._torch.dispatch import DispatchMode
from surestep._torch.tensors import is_dtensor, is_known_zero
from surestep.kernels import layout
from surestep.runtime.trees import tensors_in

# Masks hold −inf on purpose, so where several non-finite values meet, the more suspect one gets the blame.
_GIVEN_MASK, _COMPUTED_MINUS_INF, _FAULT = range(3)


class Origin(NamedTuple):
    """The operation that first made a non-finite value, and where it ran."""

    suspicion: int
    order: int
    module: str | None
    operation: str
    phase: str
    micro_batch: int | None
    # For a value that no traced operation made: the name it was given under, or "" if it has none.
    source: str | None


def most_suspect(origins: Iterable[Origin | None]) -> Origin | None:
    return max(filter(None, origins), key=lambda origin: (origin.suspicion, -origin.order), default=None)


def _storage(tensor: Tensor) -> Any:
    return layout.writable_values(tensor).untyped_storage()


def _suspicion(tensor: Tensor, if_minus_inf: int) -> int | None:
    """Return how suspect a tensor's non-finite values are, or None if it has none."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta or tensor.is_nested:
        return None
    if is_known_zero(tensor):
        return None
    values = layout.comparable_values(tensor)
    if values.isfinite().all():
        return None
    return if_minus_inf if (values < math.inf).all() else _FAULT


class Tracer(DispatchMode):
    """While active, marks the memory of each non-finite result with its origin. `sources` names given tensors."""

    supports_higher_order_operators = True  # Each, such as `torch.cond`, counts as one operation.

    def __init__(self, sources: Iterable[tuple[str, Tensor]], masks: Iterable[str]) -> None:
        super().__init__()
        self._masks = {None, "", *masks}  # The sources in which −inf is taken to be on purpose.
        self._sources = {_storage(tensor): name for name, tensor in sources}
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._padded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._order = itertools.count()
        # For when the trail is lost in a collective or a fused kernel.
        self.first_fault: Origin | None = None
        self._modules: list[str] = []
        self._micro_batch: int | None = None
        # From which autograd node on each place was current. A backward node belongs to the place that made it.
        self._timeline: list[tuple[int, str | None, int | None]] = [(-1, None, None)]

    def begin_micro_batch(self, index: int) -> None:
        self._micro_batch = index
        self._mark()

    def _place(self) -> tuple[str | None, int | None]:
        return self._modules[-1] if self._modules else None, self._micro_batch

    def _mark(self) -> None:
        """Record that autograd nodes from now on belong to the current module and micro-batch."""
        self._timeline.append((next_node_number(), *self._place()))

    @contextlib.contextmanager
    def watching(self, names: Mapping[nn.Module, str]) -> Iterator[None]:
        """Trace all operations, and follow which of the named modules is running."""

        def enter(module: nn.Module, *_: Any) -> None:
            if module in names:
                self._modules.append(names[module])
                self._mark()

        def leave(module: nn.Module, *_: Any) -> None:
            if module in names:
                self._modules.pop()
                self._mark()

        hooks = nn.modules.module  # Global hooks leave the model itself untouched.
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            warnings.catch_warnings(),
            self,
        ):
            # torch warns that they also fire for the wrapper of a compiled model, which does no harm here.
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield

    def origin_of(self, tensor: Tensor) -> Origin | None:
        return self._origins.get(_storage(tensor))

    def _here(self, suspicion: int, operation: str, source: str | None = None) -> Origin:
        """Return an origin at the operation that is running now."""
        module, micro_batch = self._place()
        phase = "forward"
        node = running_node()
        if node is not None:
            phase = "backward"
            if node[0] < next_node_number():  # Nodes that only add to `.grad` have no number.
                made = bisect.bisect_right(self._timeline, node[0], key=lambda entry: entry[0]) - 1
                _, module, micro_batch = self._timeline[made]
            operation = f"{operation} ({node[1]})"
        return Origin(suspicion, next(self._order), module, operation, phase, micro_batch, source)

    def _inherited(self, inputs: Any, operation: str) -> Origin | None:
        """Return the most suspect origin among an operation's non-finite inputs."""
        found = []
        for tensor in tensors_in(inputs):
            if (suspicion := _suspicion(tensor, _GIVEN_MASK)) is not None and _storage(tensor) not in self._padded:
                source = self._sources.get(_storage(tensor), "")
                found.append(self.origin_of(tensor) or self._here(suspicion, operation, source))
        return most_suspect(found)

    def _is_mask(self, origin: Origin, operation: str) -> bool:
        """Whether this origin is an intended mask.

        A mask is not to blame for a NaN that is made of it, such as a fully masked row's.
        """
        attends = "softmax" in operation or "attention" in operation
        return origin.suspicion == _GIVEN_MASK and (attends or origin.source in self._masks)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_dtensor, tensors_in((args, kwargs)))):
            return NotImplemented  # It comes back as operations on the shards.
        operation = getattr(func, "overloadpacket", func).__name__
        # Views make no values, fresh memory holds garbage, and collectives may not have finished.
        if getattr(func, "is_view", False) or "empty" in operation or "c10d" in getattr(func, "namespace", ""):
            return func(*args, **kwargs)
        overwrites = operation in ("copy_", "fill_", "zero_")
        inherited = self._inherited((args[overwrites:], [v for k, v in kwargs.items() if k != "out"]), operation)
        result = func(*args, **kwargs)
        results = list(tensors_in(args[:1] if result is None else result))
        if "attention" in operation and "backward" not in operation and operation.startswith("_"):
            # Fused attention also returns what its backward needs, and CUDA's pads that with +inf.
            saved = results[1:]
            results = results[:1]
            self._padded.update(map(_storage, (tensor for tensor in saved if not tensor.is_nested)))
        given = any(mark in operation for mark in ("fill", "full", "where", "scalar_tensor", "lift_fresh"))
        for tensor in results:
            suspicion = _suspicion(tensor, _GIVEN_MASK if given else _COMPUTED_MINUS_INF)
            if suspicion is None:
                continue
            if inherited is None or (suspicion == _FAULT and self._is_mask(inherited, operation)):
                self._origins[_storage(tensor)] = self._here(suspicion, operation)
            else:
                self._origins[_storage(tensor)] = inherited
            origin = self._origins[_storage(tensor)]
            if self.first_fault is None and origin.suspicion == _FAULT and origin.source != "":
                self.first_fault = origin
        return result
