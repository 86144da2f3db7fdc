"""What a user can do between steps, with a step, a guard or a callback."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from surestep._torch.modules import all_modules
from surestep.engine.engine import Engine
from surestep.plugins.ema import EMA
from surestep.plugins.step_logger import StepLogger


def record(engine: Engine, values: Mapping[str, Any]) -> None:
    logger = engine.require_plugin(StepLogger)
    logger.add_figures(values)
    if not (engine.training.counter.unread or engine.lock.is_mine()):  # Otherwise they wait for their step's row.
        logger.write_figures()


@contextlib.contextmanager
def averaged(engine: Engine) -> Iterator[None]:
    if (ema := engine.plugin(EMA)) is None:
        raise RuntimeError("There is no average of the weights. Pass its decay, as in ema=0.999.")
    training = engine.training
    start = training.step.start
    engine.lock.run(False, training.strategy.shards.reshard)
    try:
        with ema.swapped_in():
            try:
                yield
            finally:
                training.strategy.shards.reshard()  # FSDP2's whole copies would keep the average.
    finally:
        if training.step.start not in (start, None):  # A forward in the block began a step, which noted the average.
            engine.take_snapshot(all_modules(training.modules))
