"""Checks that the stages of a cut model were shared out as the cut needs."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from surestep.distributed.ranks import Ranks
from surestep.runtime.text import warn
from surestep.runtime.wrappers import unwrapped
from surestep.steps.pipeline.model_stage import ModelStage
from surestep.steps.pipeline.split import PLACE, fingerprints


def check_order(stages: Mapping[int, nn.Module], pipeline: Ranks) -> None:
    """Raise or warn if the ranks do not hold a cut model's stages in the order of the cut."""
    own = {index: getattr(unwrapped(stage), PLACE, (0, 0))[:2] for index, stage in stages.items()}
    places = {index: place for found in pipeline.gather(own) for index, place in found.items()}
    numbers, counts = zip(*map(places.__getitem__, sorted(places)), strict=True)
    count = counts[0]
    if len(set(counts)) > 1 or not count:  # Some were built by hand, or cut from another model.
        return
    if numbers == (*range(count),) * max(len(numbers) // count, 1):
        return
    message = (
        f"The model was cut into {count} stages, but the pipeline would run {list(numbers)}. Cut it into a multiple of "
        f"the {pipeline.size} ranks, and give rank r the stages [r::{pipeline.size}]."
    )
    is_a_run = numbers == (*range(numbers[0], numbers[-1] + 1),)
    if not is_a_run or isinstance(unwrapped(next(iter(stages.values()))), ModelStage):
        raise ValueError(message)
    warn(message)  # A run of a Sequential's layers is a model too.


def warn_of_other_stages_weights(stages: Iterable[nn.Module], outside: Iterable[Tensor]) -> None:
    held = fingerprints(outside)
    if any(held & getattr(unwrapped(stage), PLACE, (0, 0, set()))[2] for stage in stages):
        warn(
            "The optimizer holds other ranks' stages too, so its checkpoints will fit no other cut. Build it from this "
            "rank's stages alone, as in AdamW(stage.parameters())."
        )
