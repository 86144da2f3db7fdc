import copy
import functools
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from surestep import LBFGS, SSBroyden
from tests.support.closures import minimize, rosenbrock, variable

SAMPLES = Path(__file__).parents[2] / "samples"
KINDS = {
    "lbfgs": functools.partial(LBFGS, history_size=4),
    "lbfgs_bounded": functools.partial(LBFGS, history_size=4, bounds=(-2, torch.tensor([0.8, 2, 2, 2]))),
    "ssbroyden": SSBroyden,
}
START = [-1.2, 1, 0.5, -0.5]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("steps", "budget"), [(0, {"max_iter": 3}), (3, {"max_iter": 3}), (1, {"max_eval": 2})])
def test_resume_is_exact(kind, dtype, steps, budget):
    x = variable(START, dtype)
    optimizer = KINDS[kind]([x], **budget)
    minimize(optimizer, lambda: rosenbrock(x), steps)
    saved = through_a_file(optimizer.state_dict())
    assert all(isinstance(leaf, str | None) or torch.as_tensor(leaf).isfinite().all() for leaf in tree_leaves(saved))

    y = variable(x.detach(), dtype)
    resumed = (SSBroyden if kind == "ssbroyden" else LBFGS)([y])
    resumed.load_state_dict(saved)
    resumed.load_state_dict(optimizer.state_dict())  # If this shared memory, the two runs would disturb each other.
    expected, actual = minimize(optimizer, lambda: rosenbrock(x), 4), minimize(resumed, lambda: rosenbrock(y), 4)
    assert torch.equal(torch.stack(actual.points), torch.stack(expected.points))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_copies_go_on_alike(kind, clone):
    x = variable(START)
    optimizer = KINDS[kind]([x], max_iter=6)
    minimize(optimizer, lambda: rosenbrock(x))
    y, twin = clone((x, optimizer))
    minimize(optimizer, lambda: rosenbrock(x))
    minimize(twin, lambda: rosenbrock(y))
    assert torch.equal(x, y)


@pytest.mark.parametrize("kind", KINDS)
def test_stored_samples_of_version_1_go_on(kind):
    """Each holds the weights and state after 8 iterations from START, and the point that was tried next."""
    sample = torch.load(SAMPLES / f"{kind}_state_v1.pt", weights_only=True)
    assert sample["optimizer"]["state"][0]["version"] == 1
    x = variable(sample["weights"])
    optimizer = KINDS[kind]([x])
    optimizer.load_state_dict(sample["optimizer"])
    torch.testing.assert_close(minimize(optimizer, lambda: rosenbrock(x)).points[1], sample["next_trial"])


def test_torchs_state_goes_on():
    x = variable(START[:2])
    theirs = torch.optim.LBFGS([x], max_iter=20, line_search_fn="strong_wolfe")
    minimize(theirs, lambda: rosenbrock(x))
    ours = LBFGS([x])
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert ours.state[x]["history"]["count"] == len(theirs.state[x]["old_dirs"]) > 10
    assert ours.state[x]["n_iter"] == theirs.state[x]["n_iter"]
    minimize(ours, lambda: rosenbrock(x), steps=3)
    assert ours.result.loss < 1e-8


def stepped(make, size=4):
    x = variable(START[:size])
    optimizer = make([x])
    minimize(optimizer, lambda: rosenbrock(x))
    return optimizer


def from_the_future():
    saved = copy.deepcopy(stepped(LBFGS).state_dict())
    saved["state"][0]["version"] = 4
    return saved


@pytest.mark.parametrize(
    ("make", "saved", "message"),
    [
        (LBFGS, from_the_future, "version 4"),
        (LBFGS, lambda: stepped(SSBroyden).state_dict(), "not saved by surestep's LBFGS"),
        (LBFGS, lambda: stepped(torch.optim.Adam).state_dict(), "not saved by surestep's LBFGS"),
        (LBFGS, lambda: stepped(LBFGS, size=3).state_dict(), "sizes"),
        (LBFGS, lambda: stepped(torch.optim.LBFGS, size=3).state_dict(), "3 variables"),
        (LBFGS, lambda: LBFGS([variable([0]), variable([0])]).state_dict(), "size of optimizer's group"),
        (SSBroyden, lambda: stepped(LBFGS).state_dict(), "not saved by surestep's SSBroyden"),
        (SSBroyden, lambda: stepped(torch.optim.LBFGS).state_dict(), "not saved by surestep's SSBroyden"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(make, saved, message):
    optimizer = stepped(make)
    before = pickle.dumps(optimizer.state_dict()["param_groups"]), list(optimizer.state.values())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert pickle.dumps(optimizer.state_dict()["param_groups"]) == before[0]
    assert next(iter(optimizer.state.values())) is before[1][0]


def test_load_hooks_see_the_state():
    optimizer, seen = LBFGS([variable(START)]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(stepped(LBFGS).state_dict())
    assert seen == [1, 1]


def test_clearing_the_state_starts_afresh(solver):
    x = variable(START)
    optimizer = solver([x])
    first = minimize(optimizer, lambda: rosenbrock(x))
    optimizer.state.clear()
    x.detach().copy_(variable(START).detach())
    assert minimize(optimizer, lambda: rosenbrock(x)).losses == first.losses


def test_old_curvature_does_not_pass_for_convergence(solver):
    x = variable([1, 2], torch.float64)
    optimizer = solver([x], max_iter=50, tolerance_grad=1e-7, tolerance_change=1e-9)
    minimize(optimizer, lambda: 1e12 * (x[0] ** 2 + 3 * x[1] ** 2))
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
    minimize(optimizer, lambda: (x - 1).square().sum())
    assert x.tolist() == pytest.approx([1, 1])


def test_a_new_group_takes_the_shared_options_in_use(solver):
    x, y = variable([1], torch.float64), variable([2], torch.float64)
    optimizer = solver([x])
    optimizer.param_groups[0]["max_iter"] = 7
    optimizer.add_param_group({"params": [y]})
    assert [group["max_iter"] for group in optimizer.param_groups] == [7, 7]
