"""Faults on one rank, and ranks that disagree."""

import pytest

from tests.ranks.test_ranks import WRAPPERS, cases
from tests.support.launch import Launch, start

SCENARIOS = {
    2: [
        *cases(
            "failures",
            "a_step_goes_on",
            *(["ddp", "mean", 1, False], ["ddp", "mean", 3, True, "muon"], ["ddp", "terms", 2, True]),
            *(["ddp, unused", "sum", 1, True], ["ddp", "past ddp", 2, False], ["ddp", "mean", 2, True, "lbfgs"]),
            *(["fsdp", "mean", 1, True, "muon"], ["fsdp", "terms", 2, False]),
        ),
        *cases(
            "failures",
            "a_guard_goes_on",
            *(["ddp", "mean", False], ["ddp", "terms", True], ["fsdp", "mean", True], ["fsdp", "terms", False]),
        ),
        *cases("failures", "all_ranks_fail_at_their_own_places", ["ddp", True], ["fsdp", False]),
        *cases("failures", "accumulate_is_refused_on_one_rank", *WRAPPERS),
        *cases("failures", "a_rollback_forgets_the_failed_batch"),
        *cases("failures", "a_compiled_step_goes_on", *WRAPPERS),
        *cases("failures", "all_fail_beside_a_collective_of_their_own"),
    ],
    4: [*cases("failures", "a_step_goes_on", ["hsdp", "mean", 2, True])],
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    return {size: Launch(size, scenarios, tmp_path_factory.mktemp("faults")) for size, scenarios in SCENARIOS.items()}


@pytest.mark.parametrize(
    ("size", "scenario"),
    [pytest.param(size, s, id=f"{size}-{s[1]}{list(s[2])}") for size in SCENARIOS for s in SCENARIOS[size]],
)
@pytest.mark.xdist_group("faults")
def test_scenario(launches, size, scenario):
    launches[size].check(scenario)


@pytest.mark.parametrize("first_steps", [0, 2])
def test_none_waits_where_one_cannot_keep_up(tmp_path, first_steps):
    _, outputs = start(cases("failures", "none_waits_where_one_cannot_keep_up", [first_steps]), 2, tmp_path)
    assert all("TOLD" in output for output in outputs), outputs
