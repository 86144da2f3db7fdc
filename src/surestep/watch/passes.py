"""Traces a watched script's forward passes, and notices a validation with dropout or moving statistics."""

from torch import Tensor, nn

from surestep._torch.dispatch import compiled_frames, may_compile
from surestep.plugins.checks.modes import DROPOUTS
from surestep.plugins.checks.trace import NOISE, Cut, Trace
from surestep.plugins.checks.tracer import Tracer

_FIRST_VALIDATIONS = 3


class Passes:
    """A trace runs from the end of one backward pass or step to the next backward pass."""

    def __init__(self) -> None:
        self._tracer: Tracer | None = None
        self._frames = compiled_frames()
        self._has_met_the_compiler = False
        self._has_had_no_noise = False
        self._validations = 0
        self._next_validation = 0
        self.has_seen_backward = False

    @property
    def is_compiled(self) -> bool:
        return self._has_met_the_compiler or compiled_frames() > self._frames

    @property
    def is_tracing(self) -> bool:
        return self._tracer is not None

    def start(self) -> None:
        if self._tracer is None and not self.is_compiled and (self.has_seen_backward or not may_compile()):
            self._tracer = Tracer.start()

    def wants_validation(self, steps: int) -> bool:
        return steps >= self._next_validation

    def start_validation(self, steps: int) -> None:
        """A pass without gradients has begun. Some scripts have one in every step, so ever fewer are traced."""
        self._validations += 1
        self._next_validation = steps + 1 if self._validations < _FIRST_VALIDATIONS else 2 * steps
        self.start()

    def stop(self) -> tuple[Trace | None, Trace | None]:
        """Return the trace if it is whole, and in any case what there is of it."""
        tracer = self._tracer
        self._tracer = None
        if tracer is None:
            return None, None
        whole = tracer.take()
        self._has_met_the_compiler |= tracer.met_the_compiler
        return whole, tracer.trace

    def unused_noise(self, trace: Trace, losses: list[Tensor]) -> list[Cut]:
        """Return where a pass that none of these losses uses was in training mode."""
        noise = [cut for cut in trace.cuts if cut.kind == NOISE and not trace.refits_statistics]
        self._has_had_no_noise |= self.has_seen_backward and bool(losses) and not noise
        # A pass before every step may have decided that its term is left out.
        used = 0 if self._has_had_no_noise else trace.tested
        for loss in losses:
            used |= trace.origin_of(loss).cuts
        useful = {cut.module for cut in trace.cuts_in(used) if cut.kind == NOISE}
        unused = [cut for cut in noise if cut.module not in useful]
        return [cut for cut in unused if not trace.has_repeats or hasattr(cut.module, "running_mean")]


def is_a_mistake_in(model: set[nn.Module], noise: Cut) -> bool:
    """Dropout that was turned on alone is for sampling, unless the model does not own it and so cannot turn it off."""
    if isinstance(noise.module, DROPOUTS) and noise.resting is not None:
        return noise.resting in model and noise.module not in model
    return noise.module in model
