"""Replays an overflowed batch to find where the overflow began, and leaves everything as it was."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surestep._torch_private import all_modules, own_parameters, versions
from surestep.runtime.random_state import RandomState
from surestep.training.batches import map_tensors, tensors_in
from surestep.training.buffers import BufferSnapshot
from surestep.training.components import Components
from surestep.training.explanation import Explanation
from surestep.training.measurement import Measurement, Produced
from surestep.training.tracer import Origin, Tracer, most_suspect

_INPUT = "<input>"


class Replay(NamedTuple):
    """All that a step's forward and backward depended on, besides the model."""

    work: Any
    random: RandomState
    scale: Tensor | None
    batch_versions: list[int]


class Overflow(NamedTuple):
    """A step as it was left, in case it turns out to have overflowed."""

    step: int
    replay: Replay
    updates: int
    weight_versions: list[int]
    modes: list[bool]


class Replayer(NamedTuple):
    """A step's components, and its own ways to run a batch, measure the result and recover from an exception."""

    own: Components
    precision: torch.dtype | None
    produce: Callable[..., Produced]
    measure: Callable[[Produced, Sequence[Tensor], Tensor | None, BufferSnapshot], Measurement]
    recover: Callable[[], None]


def remember(own: Components, replay: Replay) -> Overflow:
    modes = [module.training for module in all_modules(own.modules)]
    return Overflow(own.ledger.steps + 1, replay, own.ledger.updates, versions(own.parameters()), modes)


@contextlib.contextmanager
def _sandbox(step: Replayer, overflow: Overflow) -> Iterator[BufferSnapshot]:
    device, modules = step.own.device(), all_modules(step.own.modules)
    leaves = [*step.own.parameters(), *own_parameters(modules)]
    grads, modes = [leaf.grad for leaf in leaves], [module.training for module in modules]
    if step.own.ranks is not None:  # They may be views of DDP's buckets, which the replay fills.
        grads = [grad if grad is None else grad.clone() for grad in grads]
    random, buffers = RandomState.capture(device, exact=True), BufferSnapshot(modules, with_weights=True)
    try:
        for leaf in leaves:
            leaf.grad = None
        for module, mode in zip(modules, overflow.modes, strict=False):
            module.training = mode
        overflow.replay.random.restore(device)
        with torch.compiler.set_stance("force_eager"), torch.enable_grad():
            yield buffers
    except BaseException:
        step.recover()
        raise
    finally:
        buffers.restore(all_attributes=True)
        random.restore(device)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad


def _trace(step: Replayer, overflow: Overflow) -> tuple[bool, Origin | None]:
    work, scale = map_tensors(_copied, overflow.replay.work), overflow.replay.scale
    named = step.own.names.tensors()
    masks = [name for name, tensor in named.items() if not tensor.requires_grad]
    tracer = Tracer([*named.items(), *((_INPUT, tensor) for tensor in tensors_in(work))], masks)
    names = step.own.names.modules()
    with _sandbox(step, overflow) as buffers:
        params = step.own.parameters()
        with tracer.watching(names):
            produced = step.produce(work, params, scale, step.precision, tracer)
        origin = tracer.origin_of(produced.loss) if not produced.loss.isfinite() else None
        measured = step.measure(produced, params, scale, buffers)
        if origin is None and (spoiled := measured.evidence.spoiled_buffers(names)):
            (buffer, *_) = spoiled  # Batch norm writes its statistics where no trace can see.
            fallback = Origin(0, 0, buffer.rpartition(".")[0], f"the update of '{buffer}'", "forward", None, None)
            origin = (tracer.origin_of(step.own.names.tensors()[buffer]) if buffer in named else None) or fallback
        bad = (param.grad for param in measured.evidence.bad_parameters() if param.grad is not None)
        later = most_suspect(map(tracer.origin_of, bad))
        if origin is None or (later is not None and later.order < origin.order and later.phase == "backward"):
            origin = later  # An earlier micro-batch's backward comes before this one's forward.
        if origin is None or (origin.source == "" and step.own.ranks is not None):
            origin = tracer.first_fault or origin
        if origin is not None and _is_the_scale_itself(origin, scale) and produced.loss.isfinite():
            origin = origin._replace(operation="the cast of the loss scale to float16", phase="backward")
        return bool(measured.overflowed()), origin


def _is_the_scale_itself(origin: Origin, scale: Tensor | None) -> bool:
    """Backward starts from the scale in the loss's dtype. That cast precedes autograd, so it looks like forward."""
    is_bare_cast = (origin.module, origin.operation, origin.source) == (None, "_to_copy", None)
    return is_bare_cast and scale is not None and bool(scale > torch.finfo(torch.float16).max)


class _Holder(nn.Module):
    """Lets `functional_call` swap the model's tensors for the length of a forward and a backward."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, action: Callable[[], bool]) -> bool:
        return action()


def _is_finite(step: Replayer, overflow: Overflow, scale: Tensor | None, dtype: torch.dtype | None) -> bool:
    """Replay under a loss scale and, given a `dtype`, without autocast and with no narrower tensor."""

    def widened(tensor: Tensor) -> Tensor:
        if dtype is None or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        return tensor.detach().to(torch.promote_types(tensor.dtype, dtype)).requires_grad_(tensor.requires_grad)

    holder, copies, work = _Holder(step.own.modules), {}, map_tensors(_copied, overflow.replay.work)
    state = dict((*holder.named_parameters(), *holder.named_buffers()))
    if dtype is not None and step.own.ranks is None:  # Wrappers for many ranks own their tensors.
        copies, work = {id(tensor): widened(tensor) for tensor in state.values()}, map_tensors(widened, work)
    params = [copies.get(id(param), param) for param in step.own.parameters()]

    def run() -> bool:
        buffers = BufferSnapshot(all_modules(step.own.modules))
        produced = step.produce(work, params, scale, step.precision if dtype is None else None)
        return not step.measure(produced, params, scale, buffers).overflowed()

    plain = dtype is not None and torch.amp.is_autocast_available(kind := step.own.device().type)
    with _sandbox(step, overflow), torch.autocast(kind, enabled=False) if plain else contextlib.nullcontext():
        swaps = {name: copies[id(tensor)] for name, tensor in state.items() if copies}
        return bool(torch.func.functional_call(holder, swaps, (run,)))


def _precision_cure(step: Replayer, overflow: Overflow) -> tuple[bool | None, str | None]:
    narrowest = min(param.dtype.to_real().itemsize for param in step.own.parameters()) if step.own.parameters() else 4
    ladder = [torch.float32] if step.precision is not None or (narrowest < 4 and step.own.ranks is None) else []
    if step.own.ranks is None and narrowest < 8:
        ladder.append(torch.float64)
    cures = False if narrowest == 8 else None
    for dtype in ladder:
        try:
            if _is_finite(step, overflow, None, dtype):
                return True, str(dtype).removeprefix("torch.")
            cures = False
        except (RuntimeError, TypeError):  # The model, or the device, is tied to a dtype.
            if step.own.ranks is not None:
                raise
    return cures, None


def _earliest(findings: Sequence[tuple[Origin | None, int]]) -> int | None:
    """Return the rank to blame, given each one's origin and stage. A value without a source came from another rank."""
    keys = [
        (origin.source == "", origin.phase == "backward", -stage if origin.phase == "backward" else stage, rank)
        for rank, (origin, stage) in enumerate(findings)
        if origin is not None
    ]
    return min(keys)[-1] if keys else None


def explain(step: Replayer, overflow: Overflow | None) -> Explanation:
    if overflow is None:
        return Explanation()
    work, _, scale, batch_versions = overflow.replay
    result = Explanation(
        step=overflow.step,
        weights_moved=step.own.ledger.updates != overflow.updates
        or versions(step.own.parameters()) != overflow.weight_versions,
        batch_changed=versions(list(tensors_in(work))) != batch_versions,
    )
    reproduced, origin = _trace(step, overflow)
    if not reproduced:
        return result
    rank = None
    if (team := step.own.team) is not None:
        findings = team.ranks.gather((origin, team.stage))
        rank = _earliest(findings)
        origin = None if rank is None else findings[rank][0]
    result = dataclasses.replace(result, reproduced=True, rank=rank)
    if origin is not None:
        where = {key: getattr(origin, key) for key in ("module", "operation", "phase", "micro_batch")}
        bad_input = origin.source == _INPUT or (origin.source == "" and _has_bad_array(work))
        result = dataclasses.replace(
            result, **where, bad_input=bad_input, bad_state=None if bad_input else origin.source
        )
        if origin.source is not None:
            return dataclasses.replace(result, higher_precision_cures=False)
    cures, cured_by = _precision_cure(step, overflow)
    lower = _is_finite(step, overflow, None, None) if scale is not None and scale > 1 else None
    return dataclasses.replace(result, higher_precision_cures=cures, cured_by=cured_by, lower_scale_cures=lower)


def _has_bad_array(work: Any) -> bool:
    return any(array.dtype.kind in "fc" and not np.isfinite(array).all() for array in tensors_in(work, np.ndarray))


def _copied(tensor: Tensor) -> Tensor:
    """Replays get copies of the batch, in case the model writes to its input."""
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone().requires_grad_(tensor.requires_grad)
