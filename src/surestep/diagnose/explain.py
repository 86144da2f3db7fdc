"""Replays an overflowed batch to find where the overflow began, and leaves everything as it was."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep._torch.tensors import versions
from surestep.diagnose.replay import Produce, Replayer
from surestep.diagnose.rows import blamed_rows, gradient_norm
from surestep.diagnose.tracer import Origin, Tracer, most_suspect
from surestep.engine.explanation import Explanation
from surestep.engine.state import TrainingState
from surestep.engine.suspects import Overflow
from surestep.loss.batches import MicroBatches, unmarked
from surestep.runtime.trees import leaves_of, map_tensors
from surestep.snapshot.snapshot import Snapshot

_INPUT = "<input>"
_COMMON = 0.25  # If a larger share of the rows overflows under the loss scale, the scale is to blame.


def _arguments(micro_batches: MicroBatches, names: Sequence[str], kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the batch's tensors or arrays, each with a name such as "batch['x']"."""
    for batch, _ in micro_batches:
        args, kwargs = unmarked(batch)
        positional = {names[index] if index < len(names) else f"args[{index}]": arg for index, arg in enumerate(args)}
        for name, value in {**positional, **kwargs}.items():
            yield from ((path, leaf) for path, leaf in leaves_of(value, name) if isinstance(leaf, kind))


def _trace(step: Replayer, inputs: Sequence[str]) -> tuple[bool, Origin | None]:
    """Replay the step under a `Tracer`. Return whether it overflowed again, and where that began."""
    micro_batches = step.replay.copied_micro_batches()
    scale = step.replay.scale
    named = step.training.names.tensors()
    masks = [name for name, tensor in named.items() if not tensor.requires_grad]
    arguments = [(_INPUT + name, tensor) for name, tensor in _arguments(micro_batches, inputs, Tensor)]
    tracer = Tracer([*named.items(), *arguments], masks)
    names = step.training.names.modules()
    with step.sandbox() as start:
        params, others = step.training.all_parameters()
        run = step.as_pass(micro_batches, params + others, scale, start)
        with tracer.watching(names):
            produced = step.produce(run._replace(before_micro_batch=tracer.begin_micro_batch))
        origin = tracer.origin_of(produced.loss) if not produced.loss.isfinite() else None
        measured = step.measure(run, produced, params)
        if origin is None and (spoiled := measured.suspects.spoiled_buffers(step.training.names)):
            buffer, *_ = spoiled  # Batch norm writes its statistics where no trace can see.
            fallback = Origin(0, 0, buffer.rpartition(".")[0], f"the update of '{buffer}'", "forward", None, None)
            origin = (tracer.origin_of(step.training.names.tensors()[buffer]) if buffer in named else None) or fallback
        bad = (param.grad for param in measured.suspects.bad_parameters() if param.grad is not None)
        later = most_suspect(map(tracer.origin_of, bad))
        if origin is None or (later is not None and later.order < origin.order and later.phase == "backward"):
            origin = later  # An earlier micro-batch's backward comes before this one's forward.
        if origin is None or (origin.source == "" and step.training.ranks.group is not None):
            origin = tracer.first_fault or origin
        if origin is not None and _is_the_scale_itself(origin, scale) and produced.loss.isfinite():
            origin = origin._replace(operation="the cast of the loss scale to float16", phase="backward")
        return bool(measured.overflowed()), origin


def _is_the_scale_itself(origin: Origin, scale: Tensor | None) -> bool:
    """Whether the loss scale overflowed when it was cast to float16.

    Backward starts from the scale in the loss's dtype. That cast precedes autograd, so it looks like forward.
    """
    is_bare_cast = (origin.module, origin.operation, origin.source) == (None, "_to_copy", None)
    return is_bare_cast and scale is not None and bool(scale > torch.finfo(torch.float16).max)


class _Holder(nn.Module):
    """Lets `functional_call` swap the model's tensors for the length of a forward and a backward."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, action: Callable[[], bool]) -> bool:
        return action()


def _is_finite(step: Replayer, scale: Tensor | None, dtype: torch.dtype | None) -> bool:
    """Replay under a loss scale and, given a `dtype`, without autocast and with no narrower tensor."""

    def widened(tensor: Tensor) -> Tensor:
        if dtype is None or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        return tensor.detach().to(torch.promote_types(tensor.dtype, dtype)).requires_grad_(tensor.requires_grad)

    holder = _Holder(step.training.modules)
    copies = {}
    micro_batches = step.replay.copied_micro_batches()
    state = dict((*holder.named_parameters(), *holder.named_buffers()))
    if dtype is not None and step.training.ranks.group is None:  # Wrappers for many ranks own their tensors.
        copies = {id(tensor): widened(tensor) for tensor in state.values()}
        micro_batches = map_tensors(widened, micro_batches)
    params, others = ([copies.get(id(p), p) for p in some] for some in step.training.all_parameters())

    def run(start: Snapshot) -> bool:
        replayed = step.as_pass(micro_batches, params + others, scale, start)
        if dtype is not None:
            replayed = replayed._replace(precision=None)
        return not step.measure(replayed, step.produce(replayed), params).overflowed()

    kind = step.training.device().type
    plain = dtype is not None and torch.amp.is_autocast_available(kind)
    with step.sandbox() as start, torch.autocast(kind, enabled=False) if plain else contextlib.nullcontext():
        swaps = {name: copies[id(tensor)] for name, tensor in state.items() if copies}
        return bool(torch.func.functional_call(holder, swaps, (lambda: run(start),)))


def _precision_cure(step: Replayer) -> tuple[bool | None, str | None]:
    """Return whether a wider dtype makes the step finite, or None if that is unknown, and which one does."""
    narrowest = min((param.dtype.to_real().itemsize for param in step.training.parameters()), default=4)
    wider_dtypes = []
    if step.precision is not None or (narrowest < 4 and step.training.ranks.group is None):
        wider_dtypes.append(torch.float32)
    if step.training.ranks.group is None and narrowest < 8:
        wider_dtypes.append(torch.float64)
    cures = False if narrowest == 8 else None
    for dtype in wider_dtypes:
        try:
            if _is_finite(step, None, dtype):
                return True, str(dtype).removeprefix("torch.")
            cures = False
        except (RuntimeError, TypeError):  # The model, or the device, is tied to a dtype.
            if step.training.ranks.group is not None:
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


@torch.inference_mode(False)
def explain(
    training: TrainingState,
    overflow: Overflow | None,
    precision: torch.dtype | None,
    produce: Produce,
    spike_limit: float,
    argument_names: Sequence[str],
) -> Explanation:
    """Return the rows behind the latest overflow or spike; and where an overflow began, and what cures it."""
    if overflow is None:
        return Explanation()
    training.strategy.shards.reshard()
    step = Replayer(training, precision, produce, overflow.replay, overflow.modes)
    result = Explanation(
        step=overflow.step,
        weights_moved=training.counter.updates != overflow.updates
        or versions(training.parameters()) != overflow.weight_versions,
        batch_changed=step.replay.was_written(),
    )
    if overflow.cause == "spike":
        result = dataclasses.replace(
            result,
            cause="spike",
            parameters=tuple(training.ranks.union(overflow.suspects.culprits("spike", training.names))),
            reproduced=gradient_norm(step, step.replay.copied_micro_batches()) >= spike_limit,
        )
    else:
        result = _with_origin(result, step, argument_names)
    if not result.reproduced:
        return result
    blame = blamed_rows(step, spike_limit if overflow.cause == "spike" else math.inf, result.rank)
    if result.lower_scale_cures and blame.share > _COMMON and len(blame.rows or ()) > 2:
        return dataclasses.replace(result, rows=())
    return dataclasses.replace(result, rows=blame.rows, rank=result.rank if blame.rank is None else blame.rank)


def _with_origin(result: Explanation, step: Replayer, argument_names: Sequence[str]) -> Explanation:
    training = step.training
    micro_batches, _, scale, *_ = step.replay
    reproduced, origin = _trace(step, argument_names)
    if not reproduced:
        return result
    if origin is not None and origin.source == "":  # No trace follows a value through NumPy.
        arrays = _arguments(micro_batches, argument_names, np.ndarray)
        bad = (name for name, array in arrays if array.dtype.kind in "fc" and not np.isfinite(array).all())
        origin = origin._replace(source=next((_INPUT + name for name in bad), ""))
    findings = training.ranks.gather((origin, training.strategy.layout.stage))
    rank = _earliest(findings)
    origin = None if rank is None else findings[rank][0]
    result = dataclasses.replace(result, reproduced=True, rank=None if training.ranks.group is None else rank)
    if origin is not None:
        where = {key: getattr(origin, key) for key in ("module", "operation", "phase", "micro_batch")}
        where["micro_batch"] = origin.micro_batch if step.replay.around is None else None
        result = dataclasses.replace(result, **where)
        if origin.source is not None and origin.source.startswith(_INPUT):
            argument = origin.source.removeprefix(_INPUT)
            return dataclasses.replace(result, bad_input=True, argument=argument, higher_precision_cures=False)
        if origin.source is not None:
            return dataclasses.replace(result, bad_state=origin.source, higher_precision_cures=False)
    cures, cured_by = _precision_cure(step)
    lower = _is_finite(step, None, None) if scale is not None and scale > 1 else None
    return dataclasses.replace(result, higher_precision_cures=cures, cured_by=cured_by, lower_scale_cures=lower)
