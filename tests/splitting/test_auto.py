"""With `micro_batches="auto"`, running out of memory loses no batch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from surestep import AdamW, TrainStep
from tests.splitting.test_any_loss import contrast
from tests.support.launch import ROOT, environment
from tests.support.memory import ERRORS, Limited
from tests.support.steps import lasting_state, mse
from tests.support.tensors import assert_identical

LOSSES = {"mean": mse, "contrastive": lambda m, x, y: contrast(m(x).flatten(1), m(y).flatten(1))}


def build(limit, loss="mean", micro_batches="auto", dropout=0.0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), Limited(limit, **options), nn.Dropout(dropout), nn.Linear(5, 3)).double()
    return model, TrainStep(model, AdamW(model.parameters(), lr=0.1), LOSSES[loss], micro_batches=micro_batches)


def batch(rows=16, length=1):
    return tuple(torch.randn(2, rows, length, 3, dtype=torch.float64))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("phase", "error"), [("forward", "gpu"), ("backward", "gpu"), ("forward", "cpu"), ("backward", "python")]
)
def test_the_result_is_the_whole_batchs(device, loss, phase, error):
    (model, step), (reference, plain) = build(5, loss, phase=phase, error=ERRORS[error]), build(99, loss, 1)
    for each in (batch(4), batch(), batch()):
        torch.testing.assert_close(step(*each).as_dict(), plain(*each).as_dict())
    assert (step.steps, step.micro_batches) == (3, 4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_one_long_batch_does_not_slow_the_short_ones():
    model, step = build(16)
    counts = []
    for shape in ((16, 1), (16, 4), (16, 1), (8, 2), (16, 4), (16, 8)):
        step(*batch(*shape))
        counts.append((step.micro_batches, model[1].failures))
    assert counts == [(1, 0), (4, 2), (1, 2), (1, 2), (4, 2), (8, 2)]


def test_the_failed_attempt_leaves_no_trace():
    def popping(model, items):
        return mse(model, items.pop("x"), items.pop("y"))

    states = []
    for count in ("auto", 4):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), Limited(5, "backward"))
        step = TrainStep(model, AdamW(model.parameters()), popping, micro_batches=count)
        step({"x": torch.randn(16, 3), "y": torch.randn(16, 3)})
        states.append((lasting_state(step), torch.get_rng_state()))
    assert_identical(*states)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_resumed_run_repeats_the_splits_even_with_more_memory(loss, tmp_path):
    (_, step), given = build(5, loss, dropout=0.5), [batch() for _ in range(3)]
    step(*given[0])
    step.save(tmp_path / "saved.pt")
    for each in given[1:]:
        step(*each)
    _, resumed = build(99, loss, dropout=0.5)
    resumed.load(tmp_path / "saved.pt")
    for each in given[1:]:
        resumed(*each)
    assert_identical(lasting_state(resumed), lasting_state(step))
    resumed.micro_batches = "auto"
    resumed(*given[0])
    assert resumed.micro_batches == 1


def test_the_stored_sample_opens():
    _, step = build(99, "contrastive")
    step.load(ROOT / "tests/samples/checkpoint_with_splitting_v1.pt")
    step(*batch())
    assert (step.steps, step.micro_batches) == (2, 4)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_row_that_does_not_fit_is_named_and_changes_nothing(loss):
    model, step = build(3, loss)
    before = copy.deepcopy(model.state_dict())
    for call in (step, lambda *each: step.evaluate([each])):
        with pytest.raises(torch.OutOfMemoryError, match="one row at a time does not fit"):
            call(*batch(5, 4))
    assert_identical((model.state_dict(), step.steps), (before, 0))
    assert not step(*batch(3)).skipped


def test_only_one_row_may_fit():
    (_, step), (_, plain), each = build(1), build(99, micro_batches=1), batch(5)
    assert step.evaluate([each]) == pytest.approx(plain.evaluate([each]))
    with pytest.warns(UserWarning, match="audit of the loss .* ran out of memory"):
        torch.testing.assert_close(step(*each).as_dict(), plain(*each).as_dict())


@pytest.mark.parametrize("loss", LOSSES)
def test_evaluate(device, loss):
    (model, step), (_, plain), given = build(5, loss), build(99, loss, 1), [batch(4), batch(), batch(11)]
    assert step.evaluate(iter(given)) == pytest.approx(plain.evaluate(given))
    failures = model[1].failures
    assert (step.evaluate(given), model[1].failures) == (pytest.approx(plain.evaluate(given)), failures)


def test_other_errors_and_a_fixed_number_are_left_alone():
    with pytest.raises(RuntimeError, match="shapes"):
        build(5, error=RuntimeError("shapes differ"))[1](*batch())
    with pytest.raises(torch.OutOfMemoryError, match="CUDA"):
        build(5, micro_batches=2)[1](*batch())
    with pytest.raises(ValueError, match='whole number or "auto"'):
        build(5, micro_batches="automatic")


def test_a_batch_that_the_attempt_wrote_to_is_not_taken_again():
    model, _ = build(5)
    step = TrainStep(model, AdamW(model.parameters()), lambda m, x, y: mse(m, x.mul_(2), y), micro_batches="auto")
    with pytest.raises(RuntimeError, match="Clone the tensor"):
        step(*batch())


UNDER_A_LIMIT = """
import re, resource, torch, surestep
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(2, 8192), nn.Tanh(), nn.Linear(8192, 1))
loss_fn = lambda model, x: model(x).square().mean()
x = torch.randn(4096, 2)  # Each hidden tensor takes 128 MiB.
build = lambda n: surestep.TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, micro_batches=n)
expected = build(32)(x).grad_norm
used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 150 * 2**20, -1))
step = build("auto")
torch.testing.assert_close(step(x).grad_norm, expected, rtol=1e-4, atol=0)
torch.testing.assert_close(step.evaluate([x])["loss"], float(step(x).loss), rtol=1e-4, atol=0)
print(step.micro_batches)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_for_real_under_an_address_space_limit():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1
