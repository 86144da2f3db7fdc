"""Tells of a buffer that was spoiled before any module ran, as by a method of the model's own."""

import itertools

from surestep._torch.modules import all_modules
from surestep.engine.plugin import Plugin
from surestep.engine.record import StepRecord
from surestep.kernels import TensorList
from surestep.runtime.text import listing
from surestep.snapshot.module_state import float_buffers

UNSEEN = (
    "The guard did not see this step's forward begin, so it cannot undo what that did to {}. Call guard.begin() before "
    "the forward."
)


class UnseenWrites(Plugin):
    """For a loop that the user writes."""

    name = "unseen_forward"

    def on_record(self, record: StepRecord) -> None:
        training = self.training
        if not (record.overflow and training.findings.wants(self.name)):
            return
        # Where the host learns of an overflow one step late, the next forward has written to the buffers by now.
        start = training.step.start if training.step.is_open else None
        values = float_buffers(all_modules(training.modules)) if start is None else start.forward.noted_buffers()
        if not values:
            return
        flags = TensorList(list(values.values())).square_sums(per_tensor=True).isnan().any(1)
        names = {id(tensor): name for name, tensor in training.names.tensors().items()}
        labels = [names.get(key, "a buffer") for key in values]

        def message() -> str:
            return UNSEEN.format(f"{listing(list(itertools.compress(labels, flags.tolist())))}, which holds NaN")

        training.findings.add_if(flags.any(), self.name, message)
