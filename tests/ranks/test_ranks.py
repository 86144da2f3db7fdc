"""Each scenario runs on real ranks, and asserts there."""

import itertools
import math
import subprocess
import sys

import pytest

from tests.ranks import checkpoints
from tests.support.launch import ROOT, Launch, environment, start


def cases(module, function, *arguments):
    return [(f"tests.ranks.{module}", function, tuple(each)) for each in arguments or [()]]


WRAPPERS = [["ddp"], ["fsdp"]]
ON_BOTH = [
    *cases("norms", "huge_gradients_with_an_empty_shard"),
    *cases("norms", "mixed_tensors_count_once"),
    *cases("norms", "partial_gradients_are_added_before_squaring"),
    *cases("norms", "every_rank_names_the_culprit"),
    *cases("norms", "fused_adan_on_shards"),
    *cases("replicas", "matches_one_process", ["ddp", "token_loss"], ["fsdp", "token_loss"]),
    *cases("replicas", "quasi_newton_under_ddp"),
    *cases("pipelines", "matches_one_process", ["1f1b", "token_loss", None, True]),
    *cases("pipelines", "only_the_ends_need_the_batch"),
    *cases("pipelines", "the_verdict_is_one_collective"),
]
SCENARIOS = {
    2: [
        *cases("checkpoints", "save_after_two_steps", *([how, f"from-{how}"] for how in ("ddp", "fsdp", "pipeline"))),
        *ON_BOTH,
        *cases("replicas", "matches_one_process", ["fsdp", "row_loss"]),
        *cases("replicas", "matches_one_process", ["ddp", "divided_loss"]),
        *cases("guards", "matches_one_process", ["ddp", "synced"], ["fsdp", "synced"]),
        *cases(
            "guards",
            "matches_one_process",
            *(["ddp", "plain backward"], ["ddp", "no sync"]),
            *(["fsdp", "plain backward"], ["fsdp", "no sync"]),
        ),
        *cases("guards", "matches_one_process", ["ddp", "bypass"]),
        *cases("guards", "one_bad_rank_stops_all", ["ddp"], ["fsdp"]),
        *cases(
            "guards",
            "lost_weights_stop_all_ranks",
            *(["ddp", False], ["ddp", True]),
            *(["fsdp", False], ["fsdp", True]),
        ),
        *cases("guards", "several_optimizers_resume_under_another_layout", ["ddp", "pipeline"], ["pipeline", "fsdp"]),
        *cases("guards", "a_wrapped_optimizer_resumes_under_ddp"),
        *cases("splitting", "a_loss_that_compares_rows", *itertools.product(("ddp", "fsdp"), (False, True))),
        *cases("splitting", "one_rank_runs_out", *itertools.product(("ddp", "fsdp"), ("forward", "backward"))),
        *cases(
            "splitting", "one_rank_runs_out", ["ddp", "backward", "contrastive"], ["fsdp", "forward", "contrastive"]
        ),
        *cases("splitting", "one_rank_begins_to_use_a_hooks_value", *WRAPPERS),
        *cases("splitting", "the_rows_are_named_on_their_rank", *WRAPPERS, ["pipeline"]),
        *cases(
            "losses",
            "match_one_process",
            *(["ddp", "terms"], ["ddp", "with_metrics"]),
            *(["ddp", "summed"], ["ddp", "entropy"]),
            *(["fsdp", "terms"], ["fsdp", "with_metrics"]),
            *(["fsdp", "summed"], ["fsdp", "entropy"]),
        ),
        *cases(
            "losses",
            "a_guard_weighs_over_calls_and_ranks",
            *itertools.product(("ddp", "fsdp"), ("terms", "with_metrics", "summed")),
        ),
        *cases("optimizers", "muon_and_the_average_match_one_process", ["ddp", True], ["stages by hand", False]),
        *cases("optimizers", "muon_shares_work_under_plain_ddp"),
        *cases("optimizers", "soap_matches_one_process", ["ddp", False], ["fsdp", False], ["pipeline", True]),
        *cases("optimizers", "a_bfloat16_weight_of_one_row_resumes"),
        *cases("optimizers", "soap_resumes_elsewhere", ["fsdp", "fsdp"], ["fsdp", None], [None, "fsdp"]),
        *cases(
            "runs",
            "damage_on_one_rank_takes_all_back",
            *(["ddp", 300.0], ["fsdp", 300.0]),
            *(["pipeline", math.inf], ["guard ddp", 300.0]),
        ),
        *cases("runs", "a_run_stops_on_any_ranks_signal_and_resumes", ["ddp"], ["fsdp"], ["pipeline"]),
        *cases("runs", "a_failed_write_on_one_rank_is_raised_on_all"),
        *cases("runs", "leaving_on_all_ranks_or_on_one_saves", ["fsdp"]),
        *cases("runs", "a_rank_that_leaves_alone_does_not_wait_for_ever"),
        *cases("runs", "ranks_with_fewer_batches_end_the_run"),
        *cases("runs", "validation_and_a_changed_script_resume", ["ddp"], ["fsdp"], ["pipeline"]),
        *cases("optimizers", "eight_bits_resume_bit_for_bit", *WRAPPERS),
        *cases(
            "optimizers", "eight_bits_reshard", ["fsdp", None], [None, "fsdp"], ["pipeline", "fsdp"], ["fsdp", "ddp"]
        ),
        *cases("guards", "ddp_loops_that_bend_the_pattern"),
        *cases("compiled", "matches_one_process", ["ddp", "terms", 1], ["ddp", "entropy", 2], ["fsdp", "entropy", 2]),
        *cases("compiled", "matches_one_process", ["ddp with a hook", "terms", 2]),
        *cases("compiled", "one_rank_cannot_compile", [False], [True]),
        *cases("compiled", "double_backward_in_pieces"),
        *cases("losses", "metrics_cost_no_collective"),
        *cases("losses", "a_name_may_come_late_on_one_rank"),
        *cases("losses", "rows_of_another_length_on_each_rank_are_told"),
        *cases("losses", "a_pipeline_is_exact_or_tells", ["terms"], ["with_metrics"], ["summed"], ["entropy"]),
        *cases("replicas", "tensor_parallel", [False]),
        *cases("replicas", "ddp_ranks_may_use_different_parameters"),
        *cases("replicas", "gradients_are_reduced_once", *WRAPPERS),
        *cases("replicas", "sixteen_bit_weights_lose_nothing", *WRAPPERS),
        *cases("replicas", "ddp_that_is_bypassed_or_cannot_finish"),
        *cases("replicas", "sparse_and_outside_parameters_under_ddp"),
        *cases("replicas", "fsdp_ranks_may_use_different_parameters"),
        *cases("replicas", "fsdp_micro_batches_may_use_different_parameters", ["float32"], ["bfloat16"]),
        *cases("pipelines", "ties_that_would_drift_are_refused"),
        *cases("pipelines", "a_stage_may_have_nothing_to_train"),
        *cases("checkpoints", "a_new_cut_keeps_each_groups_schedule"),
        *cases("replicas", "ranks_may_accumulate_different_counts", *WRAPPERS),
        *cases("replicas", "one_bad_rank_stops_all", ["ddp"], ["fsdp"]),
        *cases("replicas", "freezing_and_unfreezing", [False], [True]),
        *cases(
            "pipelines",
            "matches_one_process",
            ["1f1b", "divided_loss", None, False],
            ["zero-bubble", "token_loss", None, True],
        ),
        *cases("defaults", "a_loop_that_never_clipped_keeps_its_weights"),
        *cases("defaults", "stages_draw_their_own_masks", ["1f1b", None], ["interleaved", None]),
        *cases("defaults", "averaged_buffers_resume", *WRAPPERS, ["pipeline"]),
        *cases("defaults", "masks_repeat_in_a_replay_and_after_resuming"),
        *cases("pipelines", "all_stages_skip_together"),
        *cases("pipelines", "batch_norm_sees_true_rows_and_no_poison"),
        *cases("pipelines", "tuples_frozen_stages_and_stated_ties", ["1f1b"], ["zero-bubble"]),
        *cases("pipelines", "zero_bubble_reaches_weights_beside_the_input"),
        *cases("pipelines", "sixteen_bit_weights_lose_nothing"),
        *cases("pipelines", "mistakes_are_raised_on_all_ranks"),
        *cases("pipelines", "mindformers_adapter"),
        *cases("pipelines", "mindformers_inputs_are_routed"),
        *cases("pipelines", "lengths_may_cross_a_boundary"),
        *cases("pipelines", "zero_bubble_with_a_backward_that_does_not_split", ["twice"], ["reentrant"], ["compiled"]),
        *cases("pipelines", "float16_with_a_count_of_all_elements", [None]),
        *cases("replicas", "zero_redundancy_trains_but_is_not_saved"),
        *cases("replicas", "explain_spares_gradients_in_buckets"),
        *cases("replicas", "dynamic_padding_is_exact"),
        *cases("replicas", "audit_passes_batch_norm_after_a_step"),
        *cases("losses", "counting_terms_keeps_the_broadcast_of_buffers"),
        *cases("replicas", "validation_between_steps", ["ddp", True], ["fsdp", True], ["fsdp", False]),
        *cases("checkpoints", "resuming_is_bit_for_bit", *WRAPPERS, ["pipeline"]),
        *(
            ("tests.support.manual", "run_examples", (f"docs/{page}.md", "ranks: 2"))
            for page in ("ranks", "pipelines", "moving-over")
        ),
        *cases("checkpoints", "a_folder_replaces_a_file"),
        *cases("checkpoints", "faults_on_one_rank_are_raised_on_all"),
        *cases("failures", "a_step_goes_on", ["ddp", "mean", 1], ["ddp", "past ddp", 2], ["fsdp", "terms", 2]),
        *cases("failures", "a_guard_goes_on", ["ddp", "mean"], ["fsdp", "terms"]),
        *cases("failures", "all_ranks_fail_at_their_own_places", ["fsdp"]),
        *cases("failures", "accumulate_is_refused_on_one_rank", *WRAPPERS),
        *cases("failures", "an_evaluation_fails_on_all_ranks", *WRAPPERS),
        *cases("padding", "each_row_counts_once", *WRAPPERS),
        *cases("padding", "a_loss_that_gathers_keeps_the_padding", *WRAPPERS),
        *cases("failures", "a_compiled_step_goes_on", *WRAPPERS),
        *cases("failures", "all_fail_beside_a_collective_of_their_own"),
        *cases("disagreements", "replicas_are_compared", ["ddp"]),
        *cases("disagreements", "other_options_are_told", *WRAPPERS, ["guard ddp"]),
        *cases("disagreements", "save_takes_one_replica", ["ddp"]),
        *cases("disagreements", "loading_on_one_rank_or_from_two_places_is_told"),
        *cases("disagreements", "parameters_that_ddp_ignores_may_differ"),
        *cases("disagreements", "the_same_batch_is_told", ["fsdp"], ["guard ddp"]),
        *cases("disagreements", "a_forgotten_ddp_is_told"),
        *cases("disagreements", "optimizers_may_list_parameters_in_any_order", ["ddp"], ["by hand"]),
        *cases("disagreements", "a_checkpoint_of_other_options_heals_and_a_new_drift_is_told"),
        *cases("language_models", "tied_copies_that_differ_are_told_and_a_load_heals_them"),
        *cases("language_models", "mistakes_in_sharing_out_the_stages_are_told"),
        *cases("disagreements", "a_call_on_the_first_rank_alone_is_told"),
        *cases("failures", "none_waits_where_one_cannot_keep_up", [0], [2]),
        *cases(
            "language_models",
            "matches_one_process",
            ["gpt2", "1f1b", None],
            ["mixtral", "interleaved", None],
            ["gpt2", "zero-bubble", None],
        ),
        *cases("language_models", "metrics_and_every_form_of_batch"),
        *cases("language_models", "evaluate_has_no_dropout_and_leaves_no_trace"),
        *cases("language_models", "from_files_to_another_cut_and_the_whole_model"),
        *cases("language_models", "stages_by_hand_get_the_keywords_that_they_name"),
        *cases("pipeline_faults", "every_kind_of_error_reaches_all", ["1f1b", None], ["zero-bubble", None]),
        *cases("pipeline_faults", "a_language_models_bad_batches"),
        *cases("pipeline_faults", "batch_norm_is_put_back"),
        *cases("solvers", "least_squares_match_one_process", [4, 30, False], [70, 200, True], [70, 20, False]),
        *cases("solvers", "all_ranks_leave_a_saddle_for_the_same_minimum", ["LM"], ["LBFGS"]),
        *cases("solvers", "a_removable_singularity_on_one_rank"),
        *cases(
            "solvers",
            "a_trial_that_fails_on_one_rank",
            *itertools.product(("LM", "LBFGS"), ("factorization", "other", "inf")),
        ),
    ],
    4: [
        *cases("padding", "each_row_counts_once_in_a_pipeline", ["fsdp"]),
        *ON_BOTH,
        *cases("guards", "a_groups_first_tensor_comes_from_all_ranks"),
        *cases("guards", "matches_one_process", ["ddp", "synced"]),
        *cases("replicas", "tensor_parallel", [True]),
        *cases("optimizers", "any_placement_is_taken", ["Muon"], ["SOAP"]),
        *cases("optimizers", "soap_resumes_elsewhere", ["pipeline", "fsdp"]),
        *cases("optimizers", "muon_and_the_average_match_one_process", ["fsdp", True], ["stages of ddp", False]),
        *cases("replicas", "ddp_around_tensor_parallel_is_refused"),
        *cases("pipelines", "each_replica_pads_to_its_own_length", *WRAPPERS),
        *cases("pipelines", "validation_on_one_stage"),
        *cases("defaults", "stages_draw_their_own_masks", ["1f1b", "ddp"], ["1f1b", "fsdp"]),
        *cases("defaults", "tensor_parallel_ranks_share_their_masks"),
        *cases("pipelines", "float16_with_a_count_of_all_elements", ["ddp"]),
        *cases(
            "pipelines",
            "matches_one_process",
            *(["gpipe", "token_loss", "ddp", False], ["gpipe", "token_loss", "fsdp", False]),
            *(["1f1b", "token_loss", "ddp", True], ["1f1b", "token_loss", "fsdp", True]),
            *(["interleaved", "token_loss", "ddp", False], ["interleaved", "token_loss", "fsdp", False]),
            *(["zero-bubble", "token_loss", "ddp", True], ["zero-bubble", "token_loss", "fsdp", True]),
            ["1f1b", "row_loss", "plain", False],
        ),
        *cases(
            "checkpoints",
            "resume_for_two_steps",
            *([how, f"from-{saved}"] for how in ("ddp", "fsdp", "pipeline") for saved in ("fsdp", "pipeline")),
        ),
        *cases("failures", "a_step_goes_on", ["hsdp", "mean", 1]),
        *cases("disagreements", "replicas_are_compared", ["ddp"], ["pipeline"]),
        *cases("disagreements", "save_takes_one_replica", ["hsdp"], ["pipeline"]),
        *cases("disagreements", "the_same_batch_is_told", ["pipeline"]),
        *cases("disagreements", "optimizers_may_list_parameters_in_any_order", ["pipeline"]),
        *cases("disagreements", "sums_are_alike_everywhere"),
        *cases("language_models", "matches_one_process", ["qwen3", "1f1b", "fsdp"]),
        *cases("language_models", "a_replica_may_run_out_of_batches", ["ddp"]),
        *cases(
            "pipeline_faults",
            "every_kind_of_error_reaches_all",
            ["1f1b", None],
            ["1f1b", "ddp"],
            ["interleaved", "fsdp"],
        ),
        *cases("pipeline_faults", "a_sharded_stage_that_fails_midway"),
    ],
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launched = {size: Launch(size, scenarios, folder, forked=size > 2) for size, scenarios in SCENARIOS.items()}
    launched[2].check(SCENARIOS[2][0])  # Others read its checkpoints.
    return launched


@pytest.mark.parametrize(
    ("size", "scenario"),
    [
        pytest.param(size, s, id=f"{size}-{s[0].split('.')[-1]}.{s[1]}{list(s[2])}")
        for size in SCENARIOS
        for s in SCENARIOS[size]
    ],
)
@pytest.mark.xdist_group("launches")
def test_scenario(launches, size, scenario):
    launches[size].check(scenario)


@pytest.mark.parametrize("how", ["ddp", "fsdp", "pipeline"])
@pytest.mark.xdist_group("launches")
def test_a_checkpoint_of_two_ranks_resumes_on_one(launches, how):
    checkpoints.resume_for_two_steps(None, launches[2].folder / f"from-{how}")


def test_the_stored_sharded_version_1_resumes():
    checkpoints.resume_for_two_steps(None, ROOT / "tests" / "samples" / "sharded_checkpoint_v1")


@pytest.mark.parametrize(("how", "moment"), [("pipeline", "step"), ("fsdp", "save")])
def test_a_killed_rank_ends_the_others_and_spares_the_checkpoint(tmp_path, how, moment):
    codes, outputs = start(cases("checkpoints", "rank_1_is_killed", [how, moment]), 2, tmp_path)
    assert (codes, "RuntimeError" in outputs[0]) == ([1, -9], True), outputs
    checkpoints.resume_for_two_steps(None, tmp_path / "killed")


def torchrun(*arguments, cwd):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *arguments]
    run = subprocess.run(
        command, env=environment(CUDA_VISIBLE_DEVICES=""), cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_a_process_ends_cleanly_right_after_a_collective():
    command = [sys.executable, "-m", "tests.ranks.busy_at_exit"]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout.split()[-1:]) == (0, ["freed"]), run.stdout + run.stderr


def test_the_frameworks_under_torchrun(tmp_path):
    assert torchrun("-m", "tests.ranks.under_frameworks", cwd=tmp_path).count("matches") == 2
