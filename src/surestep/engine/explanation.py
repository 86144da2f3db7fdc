"""What `explain()` returns."""

import dataclasses

from surestep.runtime.text import listing, printable

MOST_ROWS = 64

# The keys are what the log calls a skip's cause.
CAUSES = {
    "loss": "the loss was non-finite",
    "gradient": "gradients were non-finite",
    "buffer": "a buffer turned non-finite",
    "update": "the optimizer made the weights non-finite",
    "weights": "the update before it had made the weights non-finite",
    "spike": "the gradient norm spiked",
    "empty": "the batch counted nothing",
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The rows behind the latest overflow or spike, and where an overflow began. Print it.

    Attributes:
        step: The step that overflowed or spiked, counted from 1, or None if none did.
        reproduced: Whether the replay did so too.
        rows: The indices in the batch of the rows without which the step is healthy, up to 64. It is empty if no row is
            to blame, and None if the rows could not be searched.
        module: The qualified name of the module where the first non-finite value appeared. It is "" for the model's
            own `forward`, and None outside the model.
        operation: The torch operation, such as "addmm" or "sqrt".
        phase: "forward" or "backward".
        micro_batch: Its index, from 0. None if the model's calls were split, and not the loss.
        bad_input: Whether the value came in with the batch.
        argument: If so, the argument that held it, such as "batch['x']".
        bad_state: The parameter or buffer that already held the value, if one did; "" for any other tensor.
        cured_by: The lowest higher precision, "float32" or "float64", in which the batch is finite.
        higher_precision_cures: Whether there is one; None if none could be tried.
        lower_scale_cures: Whether the batch is finite without the loss scale; None if there was no scale above 1.
        weights_moved: Whether the weights have changed since, so that the replay may differ from the step.
        batch_changed: Whether the batch's tensors were overwritten since.
        rank: On several ranks, the one where the value appeared, and whose batch has the `rows`.
        cause: "spike" for a spike. From a `Guard`, which cannot replay: the log's word for what was non-finite.
        parameters: With `cause`, the parameters whose gradients were non-finite, and the buffers that turned so.
            For a spike, those with the largest gradients.
    """

    step: int | None = None
    reproduced: bool = False
    module: str | None = None
    operation: str | None = None
    phase: str | None = None
    micro_batch: int | None = None
    bad_input: bool = False
    bad_state: str | None = None
    cured_by: str | None = None
    higher_precision_cures: bool | None = None
    lower_scale_cures: bool | None = None
    weights_moved: bool = False
    batch_changed: bool = False
    rank: int | None = None
    cause: str | None = None
    parameters: tuple[str, ...] = ()
    rows: tuple[int, ...] | None = None
    argument: str | None = None

    def __str__(self) -> str:
        if self.step is None:
            return "Nothing overflowed, so there is nothing to explain."
        if self.cause not in (None, "spike"):
            involved = f" Involved: {listing(self.parameters)}." if self.parameters else ""
            return (
                f"In step {self.step}, {CAUSES[self.cause]}.{involved} A TrainStep would replay it to find the origin."
            )
        if self.cause == "spike":
            largest = f" The largest gradients: {listing(self.parameters)}." if self.parameters else ""
            sentences = [f"In step {self.step}, {CAUSES['spike']}.{largest}", *self._rows()]
        elif self.reproduced:
            sentences = [self._finding(), *self._rows(), *self._advice()]
        else:
            sentences = [f"Step {self.step} overflowed, but its replay was finite."]
        if self.weights_moved:
            sentences.append("The weights have moved since that step, so the replay may differ from it.")
        if self.batch_changed:
            sentences.append("The batch's tensors were overwritten since that step, so the replay may differ from it.")
        return printable(" ".join(sentences))

    def _rows(self) -> list[str]:
        if self.rows is None:
            return []
        if not self.rows and self.lower_scale_cures:
            return ["No row is to blame: many of them overflow under this loss scale."]
        if not self.rows:
            return ["No row is to blame: each part of the batch that was tried fails too."]
        which = f"row{'s' * (len(self.rows) > 1)} {listing(list(map(str, self.rows)))}"
        batch = (
            "the batch" if self.rank is None else "that rank's batch" if self.operation else f"rank {self.rank}'s batch"
        )
        more = ", and perhaps from more" if len(self.rows) >= MOST_ROWS else ""
        return [f"It comes from {which} of {batch}{more}."]

    def _finding(self) -> str:
        if self.operation is None:
            return f"In step {self.step}, the gradients overflowed while they were accumulated, reduced or unscaled."
        place = {None: "the loss function", "": "the model's own forward"}.get(self.module, f"module '{self.module}'")
        part = "" if self.micro_batch is None else f" of micro-batch {self.micro_batch}"
        rank = "" if self.rank is None else f" on rank {self.rank}"
        return (
            f"In step {self.step}, the first non-finite value appeared in {place}, at {self.operation}, in the "
            f"{self.phase} pass{part}{rank}."
        )

    def _advice(self) -> list[str]:
        if self.bad_input:
            return [f"The input was already non-finite, in {self.argument}: check the data."]
        if self.bad_state == "":
            return ["It was already in a tensor that is neither the model's nor visible in the batch: check that one."]
        if self.bad_state is not None:
            return [f"'{self.bad_state}' was already non-finite: load an earlier checkpoint."]
        advice = ["The input was finite."]
        if self.lower_scale_cures:
            advice.append("A lower loss scale cures it.")
        if self.higher_precision_cures:
            advice.append(f"Higher precision cures it: the batch is finite in {self.cured_by}.")
        elif self.higher_precision_cures is not None:
            advice.append("Higher precision does not cure it: look for a division by zero, or a log or root of zero.")
        return advice
