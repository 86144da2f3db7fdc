"""Under Trainer, a step whose labels are all -100 leaves no trace."""

import pytest
import torch
import transformers as hf

from surestep.integrations.transformers import GuardCallback
from tests.support.callbacks import language_model_run
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
TOKENS = torch.randint(2, 32, (2, 5), generator=torch.Generator().manual_seed(0))
NOTHING = torch.full_like(TOKENS, -100)
# No token comes before the first, so nothing predicts it.
ONLY_THE_FIRST = torch.cat([TOKENS[:, :1], NOTHING[:, 1:]], dim=1)


def run(folder, labels, guarded=True, **options):
    return language_model_run(folder, TOKENS, labels, [GuardCallback()] * guarded, **options)


@pytest.mark.parametrize(
    ("empty", "options"),
    [
        (NOTHING, {}),
        (ONLY_THE_FIRST, {}),
        (NOTHING, {"label_smoothing_factor": 0.1}),
        (NOTHING, {"gradient_accumulation_steps": 2}),
    ],
)
def test_a_step_without_labels_is_skipped(tmp_path, empty, options):
    count = options.get("gradient_accumulation_steps", 1)
    found, counters = run(tmp_path, [TOKENS] * count + [empty] * count + [TOKENS] * count, **options)
    assert_identical(found, run(tmp_path, [TOKENS] * 2 * count, **options)[0])
    assert (counters["steps"], counters["skips"]) == (3, 1)


def test_one_batch_with_labels_makes_the_step_count(tmp_path):
    labels = [NOTHING, TOKENS, TOKENS, NOTHING]
    found, counters = run(tmp_path, labels, gradient_accumulation_steps=2)
    torch.testing.assert_close(found, run(tmp_path, labels, guarded=False, gradient_accumulation_steps=2)[0])
    assert counters["skips"] == 0


@pytest.mark.parametrize("weight", [0, 1])
def test_a_loss_of_the_users_own_may_learn_without_labels(tmp_path, weight):
    class Distilling(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return weight * model(inputs["input_ids"]).logits.square().mean()

    assert run(tmp_path, [NOTHING], kind=Distilling)[1]["skips"] == 1 - weight
