"""The scenarios of `tests/ranks`, with a simulated GPU for each rank and a stand-in for NCCL.

Each fails if a rank, on any of its threads, uses another's GPU.
"""

import itertools
import math

import pytest

from tests.ranks.test_ranks import WRAPPERS, cases
from tests.simulator import build
from tests.support.launch import Launch

pytestmark = pytest.mark.skipif(bool(build.why_unavailable()), reason=build.why_unavailable() or "")

SCENARIOS = {
    2: [
        *cases("gpus", "the_host_waits_once_a_step", *WRAPPERS, ["guard ddp"], ["guard fsdp"], ["pipeline"]),
        *cases("gpus", "any_way_to_name_the_backend_works", [None], ["nccl"], ["cuda:nccl"], ["cpu:gloo,cuda:nccl"]),
        *cases("gpus", "ddp_needs_no_current_device"),
        *cases("gpus", "offloaded_shards_match_one_process"),
        *cases("replicas", "matches_one_process", ["fsdp", "token_loss"], ["fsdp", "divided_loss"]),
        *cases("replicas", "matches_one_process", ["ddp", "row_loss"]),
        *cases("replicas", "one_bad_rank_stops_all", *WRAPPERS),
        *cases("replicas", "quasi_newton_under_ddp"),
        *cases("replicas", "audit_passes_batch_norm_after_a_step"),
        *cases("norms", "every_rank_names_the_culprit"),
        *cases("guards", "matches_one_process", ["ddp", "synced"], ["fsdp", "synced"]),
        *cases("guards", "one_bad_rank_stops_all", *WRAPPERS),
        *cases("guards", "lost_weights_stop_all_ranks", *itertools.product(("ddp", "fsdp"), (False, True))),
        *cases("losses", "match_one_process", ["ddp", "terms"], ["fsdp", "entropy"]),
        *cases("splitting", "one_rank_runs_out", ["ddp", "backward"], ["fsdp", "forward"]),
        *cases("losses", "a_name_may_come_late_on_one_rank"),
        *cases("losses", "rows_of_another_length_on_each_rank_are_told"),
        *cases("optimizers", "muon_and_the_average_match_one_process", ["fsdp", False], ["pipeline", True]),
        *cases("runs", "damage_on_one_rank_takes_all_back", ["fsdp", math.inf], ["pipeline", 300.0]),
        *cases("runs", "damage_on_one_rank_takes_all_back", ["guard fsdp", 300.0]),
        *cases("gpus", "a_run_saves_and_resumes", *WRAPPERS, ["pipeline"]),
        *cases("pipelines", "matches_one_process", ["gpipe", "row_loss", None, False]),
        *cases("pipelines", "matches_one_process", ["zero-bubble", "divided_loss", None, False]),
        *cases("pipelines", "matches_one_process", ["interleaved", "token_loss", None, True]),
        *cases("pipelines", "all_stages_skip_together"),
        *cases("pipelines", "float16_with_a_count_of_all_elements", [None]),
        *cases("failures", "a_step_goes_on", ["ddp", "mean", 3, "muon"], ["ddp", "terms", 2]),
        *cases("failures", "a_step_goes_on", ["ddp, unused", "sum", 1], ["ddp", "mean", 2, "lbfgs"]),
        *cases("failures", "a_step_goes_on", ["fsdp", "mean", 1, "muon"], ["fsdp", "mean", 1, "soap"]),
        *cases("optimizers", "soap_matches_one_process", ["fsdp", False]),
        *cases("failures", "a_guard_goes_on", ["ddp", "terms"], ["fsdp", "mean"]),
        *cases("failures", "all_ranks_fail_at_their_own_places", ["ddp"]),
        *cases("failures", "a_rollback_forgets_the_failed_batch"),
        *cases("failures", "an_evaluation_fails_on_all_ranks", ["fsdp"]),
        *cases("disagreements", "a_flipped_bit_is_told_in_time"),
        *cases("disagreements", "replicas_are_compared", ["guard ddp"]),
        *cases("disagreements", "the_same_batch_is_told", ["ddp"]),
        *cases("language_models", "matches_one_process", ["gemma2", "gpipe", None], ["llama", "zero-bubble", None]),
        *cases("pipeline_faults", "every_kind_of_error_reaches_all", ["gpipe", None], ["interleaved", None]),
    ],
    4: [
        *cases("pipelines", "matches_one_process", ["1f1b", "token_loss", "fsdp", True]),
        *cases("pipelines", "matches_one_process", ["zero-bubble", "token_loss", "fsdp", True]),
        *cases("failures", "a_step_goes_on", ["hsdp", "mean", 1]),
        *cases("disagreements", "replicas_are_compared", ["hsdp"]),
    ],
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    return {
        size: Launch(size, scenarios, tmp_path_factory.mktemp("gpus"), "tests.simulator.rank")
        for size, scenarios in SCENARIOS.items()
    }


@pytest.mark.parametrize(
    ("size", "scenario"),
    [
        pytest.param(size, s, id=f"{size}-{s[0].split('.')[-1]}.{s[1]}{list(s[2])}")
        for size in SCENARIOS
        for s in SCENARIOS[size]
    ],
)
@pytest.mark.xdist_group("simulated launches")
def test_scenario(launches, size, scenario):
    launches[size].check(scenario)
