"""An exponential moving average of the trained weights and the buffers, which can stand in for them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import surestep.formats as formats
from surestep._torch.tensors import local_shard
from surestep.checkpoint.matching import mismatch
from surestep.distributed.dtensors import sharded_like
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.report import StepReport
from surestep.engine.state import TrainingState
from surestep.kernels import TensorList, Update, compute_dtype, reference
from surestep.kernels.rules import AVERAGE, Options
from surestep.optim import state as states
from surestep.plugins.moving_buffers import MovingBuffers, Slot, is_always_followed
from surestep.runtime.flags import Flag
from surestep.runtime.interrupts import uninterrupted
from surestep.runtime.text import warn
from surestep.snapshot.copies import same_bits
from surestep.snapshot.module_state import ModuleState
from surestep.snapshot.snapshot import Snapshot
from surestep.snapshot.training import Table, Weights

_SWAPPED_IN = (
    "The average stands in for the weights, so nothing can be trained, saved or loaded. Do that after the "
    "`with averaged():` block. For the average's values alone, copy model.state_dict() inside it."
)
_NOT_SAVED = "The checkpoint has no average of the weights, so the average starts at the loaded ones."

_OWNER = "The average"
# The average of one dummy value. Its count of updates is on the device, which alone knows of a skip in time.
_CLOCK = "clock"

States = dict[Any, states.State]  # By parameter, by a buffer's slot, and the clock's.


class EMA(Plugin):
    """Σ βᵗ⁻ᵏθₖ / Σ βᵗ⁻ᵏ over the applied updates. A tensor needs none for as long as it has not moved."""

    def __init__(self, training: TrainingState, decay: float) -> None:
        super().__init__(training)
        self._options = Options(0.0, float(decay))
        self._buffers = MovingBuffers(training.modules)
        self._noted: ModuleState | None = None
        self._dummy = torch.zeros(1, dtype=torch.float32, device=training.device())
        self.states = self._with_clock(0)
        self._update: Update | None = None
        self._is_swapped_in = False

    def obstacle(self) -> str | None:
        return _SWAPPED_IN if self._is_swapped_in else None

    def tables(self) -> list[Table]:
        return [self.states]

    def _with_clock(self, updates: int) -> States:
        return {_CLOCK: states.loaded(_OWNER, (AVERAGE,), self._dummy, {"step": updates})}

    def _start(self, key: Tensor | Slot, tensor: Tensor, value: Tensor) -> None:
        """It has had this value at all updates so far."""
        so_far = {"step": self.states[_CLOCK]["step"], "average": value}
        self.states[key] = states.loaded(_OWNER, (AVERAGE,), tensor, so_far)

    def before_update(self, produced: Produced, live: Sequence[Tensor]) -> None:
        """Do all that can fail before the weights move."""
        assert self.training.step.start is not None
        for param in produced.trained:
            if param.requires_grad and param not in self.states:
                self._start(param, param, param)
        self._noted = self.training.step.start.forward
        self.before_snapshot()
        self._bound(self._followed()).unbind()

    def before_snapshot(self) -> None:
        """Follow the buffers that have moved since the latest step began, while their earlier values are known."""
        for slot, tensor, before in self._buffers.newcomers(self.states, self._noted):
            self._start(slot, tensor, before)

    def _followed(self) -> dict[Any, Tensor]:
        """Return the live tensor behind each average. A buffer may be gone, or have another shape."""
        found: dict[Any, Tensor] = {key: key for key in self.states if isinstance(key, Tensor)}
        for slot, tensor in self._buffers.present().items():
            if slot in self.states and self.states[slot]["average"].shape == tensor.shape:
                found[slot] = tensor.detach() if tensor.requires_grad else tensor
        return found

    def _bound(self, followed: Mapping[Any, Tensor]) -> Update:
        tensors = [*followed.values(), self._dummy]
        found = [self.states[key] for key in (*followed, _CLOCK)]
        listed = TensorList(tensors)  # The rule reads no gradient.
        if self._update is None or not self._update.rebind(AVERAGE, tensors, listed, found):
            for tensor, state in zip(tensors, found, strict=True):
                states.prepare(_OWNER, AVERAGE, tensor, state, None)
            self._update = Update(AVERAGE, tensors, listed, found)
        return self._update

    def after_update(self, report: StepReport, skipped: Flag) -> None:
        """A step that gave a buffer a new shape is one that the host has waited for."""
        if skipped is True:
            return
        skipping = reference.skipping(skipped.to(report.loss.dtype)) if isinstance(skipped, Tensor) else None
        followed = self._followed()
        if skipping is None:
            lapsed = {key for key in self.states if isinstance(key, tuple) and key not in followed}
            for slot in lapsed:
                del self.states[slot]
            for slot, tensor in self._buffers.present().items():
                if slot not in followed and (slot in lapsed or is_always_followed(tensor)):
                    self._start(slot, tensor, tensor)
                    followed[slot] = tensor.detach()
        self._bound(followed).apply(self._options, skipping)

    def _averaged_parameters(self) -> dict[str, Tensor]:
        """Where forward has put another parameter in the place of one, the optimizer's is out of date."""
        names = self.training.names
        replaced = names.replaced()
        return {name: param for name, param in names.trained().items() if id(param) not in replaced}

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights' averages by name."""
        return {
            name: self.states[param]["average"] if param in self.states else _widened(param)
            for name, param in self._averaged_parameters().items()
            if param.requires_grad or param in self.states
        }

    def state_dict(self) -> dict[str, Any]:
        """Return two entries of a checkpoint: the finished averages by name, and what it takes to go on with them."""
        followed = self._followed()
        buffers = {name: self.states[slot]["average"] for name, slot in self._slots().items() if slot in followed}
        updates = self.states[_CLOCK]["step"]
        own = {
            "version": formats.AVERAGE.version,
            "updates": 0 if updates.is_meta else int(updates),
            "buffers": list(buffers),
        }
        return {"average": self.tensors() | buffers, "average_state": own}

    def _slots(self) -> dict[str, Slot]:
        """Return the buffers by their names in the state dict. One may have several."""
        slots = {id(tensor): slot for slot, tensor in self._buffers.present().items()}
        named = self.training.names.model_state(keep_vars=True).items() if slots else ()
        return {name: slots[id(value)] for name, value in named if id(value) in slots}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """Without a saved average, it starts afresh."""
        entries = formats.upgraded(formats.AVERAGE, dict(checkpoint))
        saved = entries["average"]
        own = entries["average_state"]
        if type(updates := own["updates"]) is not int or not 0 <= updates < 2**62:
            raise mismatch(f"its average counts {updates!r} updates")
        found = self._with_clock(updates)
        for name, param in self._averaged_parameters().items():
            if name in saved:
                if getattr(saved[name], "shape", None) != param.shape:
                    raise mismatch(f"the average of {name} has another shape")
                state = {"step": updates, "average": sharded_like(saved[name], param)}
                found[param] = states.loaded(_OWNER, (AVERAGE,), param, state)
        present = self._buffers.present()
        for name, slot in self._slots().items():
            if name in saved:  # A buffer may take another shape as it loads.
                like = saved[name].to(present[slot])
                found[slot] = states.loaded(_OWNER, (AVERAGE,), like, {"step": updates, "average": saved[name]})
        return functools.partial(self._take, found, _NOT_SAVED if checkpoint and "average" not in checkpoint else None)

    def _take(self, matched: States, warning: str | None) -> None:
        self.states = matched
        self._noted = None
        if warning is not None:
            warn(warning)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """What a forward in the block writes to buffers and parameters is undone too."""
        if self._is_swapped_in:
            with self.training.lasting_snapshot():
                yield
            return
        followed = self._followed()
        weights = Weights([key for key in followed if isinstance(key, Tensor)], on_host=False)
        start = self.training.lasting_snapshot(weights)
        try:
            self._swap_in(followed)
            yield
        finally:
            self._swap_out(start)

    @uninterrupted
    def _swap_in(self, followed: Mapping[Any, Tensor]) -> None:
        self._is_swapped_in = True
        for key, tensor in followed.items():
            target = local_shard(tensor).data  # That leaves the version counters alone.
            value = local_shard(self.states[key]["average"])
            # A constant buffer may be a read-only file mapping.
            may_be_constant = target.is_cpu and not isinstance(tensor, nn.Parameter) and not target.is_complex()
            if not (may_be_constant and same_bits(target, value.to(target.dtype))):
                target.copy_(value)
        torch.clear_autocast_cache()

    @uninterrupted
    def _swap_out(self, start: Snapshot) -> None:
        start.restore()
        self._is_swapped_in = False


def _widened(param: Tensor) -> Tensor:
    return param.detach().to(compute_dtype(param.dtype), copy=True)
