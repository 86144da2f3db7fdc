"""What the guard sends does not grow with the number of ranks. They are torch's fake ones."""

import pytest

from benchmarks.many_ranks import LAYOUTS, built, fake_ranks, traffic_of
from surestep import DynamicScale


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_sends_the_same_on_1024_ranks_as_on_16(layout):
    found = []
    for size in 16, 1024:
        with fake_ranks(size):  # With a scale below 1, the ranks also agree on the largest gradient.
            found.append(traffic_of(built(layout, loss_scale=DynamicScale(1, minimum=0.5), max_skips=None)))
    assert found[0] == found[1]
    assert found[1].collectives == {"DDP, Guard": 1, "pipeline": 3, "pipeline, new shapes": 4}.get(layout, 2)
    assert found[1].bytes <= 256
