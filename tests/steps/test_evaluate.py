import copy

import pytest
import torch
from torch import nn

from surestep import Adan, TrainStep
from tests.loss.test_exact_or_told import EXACT, TOLD, WEIGHTS, X, Y, entropy
from tests.support import terms
from tests.support.cuda import here
from tests.support.findings import told
from tests.support.steps import batches, lasting_state, mse, network
from tests.support.tensors import assert_identical

PARTS = list(zip(X.split([2, 0, 6, 3]), Y.split([2, 0, 6, 3]), strict=True))
NAMES = [
    "a mean",
    "a cross-entropy",
    "smoothed and ignored",
    "class weights times a constant",
    "a sum and its count",
    "a loss and a metric",
    "a mean and penalties",
    "penalties of many shapes",
]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_mean_over_all_batches(device, name, grad):
    model, enabled = nn.Linear(4, 3).double(), set()
    step = TrainStep(
        model,
        Adan(model.parameters()),
        lambda *args: enabled.add(torch.is_grad_enabled()) or EXACT[name](*args),
        micro_batches=2,
    )
    expected = EXACT[name](model, *here((X, Y)))
    expected = (
        expected
        if isinstance(expected, dict)
        else {"loss": expected[0] / expected[1] if isinstance(expected, tuple) else expected}
    )
    with told() as found:
        assert step.evaluate(iter(here(PARTS)), grad=grad) == pytest.approx(
            {key: value.item() for key, value in expected.items()}
        )
    assert (found, enabled) == ([], {grad})


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "a summed cross-entropy",
        "ignored labels and a z-loss",
        "a mean of selected rows",
        "a loss and an accuracy",
        "a sum",
        "a mean over a mask",
        "a root",
    ],
)
def test_a_mean_that_is_not_exact_is_told(device, name, grad):
    model = nn.Linear(4, 3).double()
    with told() as found:
        TrainStep(model, Adan(model.parameters()), TOLD[name]).evaluate(here(PARTS), grad=grad)
    assert [each.check for each in found] == ["loss_form"]


def test_a_metric_that_is_the_loss_equals_it_and_one_batch_is_always_exact():
    def loss_fn(model, x, y):
        return {"loss": (loss := 0.5 * entropy(model, x, y, weight=WEIGHTS)), "again": loss.detach(), "share": x.mean()}

    model = nn.Linear(4, 3).double()
    with told() as found:
        figures = TrainStep(model, Adan(model.parameters()), loss_fn).evaluate(PARTS)
        TrainStep(model, Adan(model.parameters()), TOLD["a root"]).evaluate([(X, Y)])
    assert (figures, found) == (pytest.approx({key: value.item() for key, value in loss_fn(model, X, Y).items()}), [])


def test_terms_that_differentiate_the_model():
    model, batch = terms.fresh(), terms.data(9)
    with pytest.raises(RuntimeError, match="grad=True"):
        TrainStep(model, Adan(model.parameters()), terms.stated).evaluate([batch])
    _, metrics = terms.whole_batch(model, *batch)
    found = TrainStep(model, Adan(model.parameters()), terms.stated).evaluate(
        zip(*(t.split(4) for t in batch), strict=True), grad=True
    )
    assert found == pytest.approx({**metrics, "loss": metrics["energy"] + metrics["force"] + metrics["total"]})


@pytest.mark.parametrize("fails", [False, True])
def test_it_runs_in_evaluation_mode_and_leaves_everything_as_it_was(fails):
    model, given = network(dropout=0.5), batches(3)
    model[2].eval()
    step = TrainStep(model, Adan(model.parameters()), lambda m, x, y: mse(m, x, y) + 0 * torch.rand(()))
    step(*given[0])

    def everything():
        return lasting_state(step), torch.get_rng_state(), [m.training for m in model.modules()], terms.gradient(model)

    before, expected = everything(), mse(copy.deepcopy(model).eval(), *map(torch.cat, zip(*given, strict=True)))
    if fails:
        for bad in ([], given[0][0], [*given, (1, 2, 3)]):
            with pytest.raises((TypeError, ValueError)):
                step.evaluate(bad)
    else:
        loader = torch.utils.data.DataLoader(given, batch_size=None, shuffle=True)
        assert step.evaluate(loader) == {"loss": pytest.approx(expected.item())}
    assert_identical(everything(), before)
