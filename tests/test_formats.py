import copy
import json
from pathlib import Path

import pytest
import torch

from surestep import formats
from tests.support.tensors import assert_identical

SAMPLES = Path(__file__).parent / "samples"
FORMATS = {name: kind for name, kind in vars(formats).items() if isinstance(kind, formats.Format)}


def sample(name, *keys):
    path = SAMPLES / name
    state = json.loads(path.read_text()) if path.suffix == ".json" else torch.load(path, weights_only=True)
    for key in keys:
        state = state[key]
    return state


@pytest.mark.parametrize("name", FORMATS)
def test_a_newer_version_is_refused(name):
    kind = FORMATS[name]
    state = kind.version + 1
    for key in reversed(kind.version_path):
        state = {key: state}
    with pytest.raises(ValueError, match=rf"version {kind.version + 1} in here, .* Upgrade surestep\.$"):
        formats.upgraded(kind, state, " in here")


@pytest.mark.parametrize("state", [{}, [], {"version": "1"}])
def test_a_checkpoint_needs_a_version(state):
    with pytest.raises(ValueError, match="not a surestep checkpoint"):
        formats.upgraded(formats.CHECKPOINT, state)


@pytest.mark.parametrize(
    ("name", "place", "added"),
    [
        ("CHECKPOINT", ["checkpoint_v1.pt"], {"further_optimizers", "configurations", "flags"}),
        ("CHECKPOINT", ["run_v2/best"], set()),
        ("AVERAGE", ["checkpoint_v2_with_average.pt"], {"average_state"}),
        ("AVERAGE", ["trainer_checkpoint_v1/surestep_average.pt"], {"average_state"}),
        ("AVERAGE", ["trainer_checkpoint_v2/surestep_average.pt"], set()),
        ("AVERAGE_FILE", ["trainer_checkpoint_v2/surestep_average.pt"], set()),
        ("CONFIGURATION", ["run_v2/best", "configurations", "built"], set()),
        ("RUN", ["run_v1.pt", "run"], {"validation", "limits", "went_back_to"}),
        ("RUN", ["run_v2/best", "run"], set()),
        ("MUON", ["muon_model_state_v1.pt", "optimizer"], {"layout"}),
        ("SOLVER", ["lbfgs_state_v1.pt", "optimizer", "state", 0], {"stopping"}),
        ("SOLVER", ["lbfgs_rescaled_state_v1.pt", "optimizer", "state", 0], {"stopping", "limit"}),
        ("SOLVER", ["lbfgs_state_v2.pt", "optimizer", "state", 0], set()),
        ("SOLVER", ["lbfgs_state_v3.pt", "optimizer", "state", 0], set()),
        ("CALLBACK", ["callback_state_v1.json"], set()),
        ("CALLBACK_SCRIPT", ["trainer_checkpoint_v2/surestep_script.pt"], set()),
    ],
)
def test_a_sample_is_upgraded_once_and_stays_as_it_was(name, place, added):
    state = sample(*place)
    before = copy.deepcopy(state)
    result = formats.upgraded(FORMATS[name], state)
    assert result.keys() ^ state.keys() == added
    assert_identical(state, before)
    assert_identical(formats.upgraded(FORMATS[name], result), result)


def test_an_average_without_a_count_is_warmed_up_and_a_missing_one_starts_afresh():
    old = formats.upgraded(formats.AVERAGE, sample("checkpoint_v2_with_average.pt"))
    missing = formats.upgraded(formats.AVERAGE, sample("checkpoint_v1.pt"))
    assert 0.999999 ** old["average_state"]["updates"] == 0
    assert (missing["average"], missing["average_state"]["updates"]) == ({}, 0)
