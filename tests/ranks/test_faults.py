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
        *cases("failures", "an_evaluation_fails_on_all_ranks", *WRAPPERS),
        *cases("failures", "a_rollback_forgets_the_failed_batch"),
        *cases("failures", "a_compiled_step_goes_on", *WRAPPERS),
        *cases("failures", "all_fail_beside_a_collective_of_their_own"),
        *cases("disagreements", "a_flipped_bit_is_told_in_time", [True]),
        *cases("disagreements", "replicas_are_compared", ["ddp", False], ["guard ddp", True]),
        *cases("disagreements", "other_options_are_told", *WRAPPERS, ["guard ddp"]),
        *cases("disagreements", "save_takes_one_replica", ["ddp"]),
        *cases("disagreements", "loading_on_one_rank_or_from_two_places_is_told"),
        *cases("disagreements", "parameters_that_ddp_ignores_may_differ"),
        *cases("disagreements", "the_same_batch_is_told", ["ddp", True], ["fsdp", False], ["guard ddp", False]),
        *cases("disagreements", "a_forgotten_ddp_is_told"),
        *cases("disagreements", "a_call_on_the_first_rank_alone_is_told"),
    ],
    4: [
        *cases("failures", "a_step_goes_on", ["hsdp", "mean", 1, True]),
        *cases("disagreements", "replicas_are_compared", ["ddp", False], ["hsdp", True], ["pipeline", False]),
        *cases("disagreements", "save_takes_one_replica", ["hsdp"], ["pipeline"]),
        *cases("disagreements", "the_same_batch_is_told", ["pipeline", False]),
        *cases("disagreements", "sums_by_doubling_are_alike_everywhere"),
    ],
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
