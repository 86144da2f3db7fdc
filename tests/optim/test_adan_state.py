import copy
import io
import pickle
from pathlib import Path

import pytest
import pytorch_optimizer
import torch

from benchmarks.peers import timm_adan
from surestep import Adan
from tests.support.tensors import FLOATS, assert_identical, with_grad

SAMPLES = Path(__file__).parents[1] / "samples"


def train(optimizer, grads):
    param = optimizer.param_groups[0]["params"][0]
    for grad in grads:
        param.grad = grad.to(param.dtype).clone()
        optimizer.step()
    return param


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
@pytest.mark.parametrize("carry", [through_a_file, lambda state: state])
def test_resuming_is_bit_exact(backend, dtype, carry):
    grads = torch.randn(6, 50)
    optimizer = Adan([torch.randn(50).to(dtype).requires_grad_()], lr=1e-3, weight_decay=0.1, max_grad_norm=1)
    resumed = Adan([train(optimizer, grads[:3]).detach().clone().requires_grad_()], lr=5.0)
    resumed.load_state_dict(carry(optimizer.state_dict()))
    assert_identical(resumed.state_dict(), optimizer.state_dict())
    assert_identical(train(resumed, grads[3:]), train(optimizer, grads[3:]))
    assert_identical(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_is_independent(duplicate):
    grads, optimizer = torch.randn(4, 3), Adan([with_grad(torch.ones(3))])
    train(optimizer, grads[:2])
    twin = duplicate(optimizer)
    assert_identical(train(twin, grads[2:]), train(optimizer, grads[2:]))


def in_the_authors_form(state):
    for group in state["param_groups"]:
        del group["caution"]
        group.update(max_grad_norm=0.0, foreach=True, fused=False)
    return state


@pytest.mark.parametrize(
    ("make", "convert"),
    [
        (lambda params, **options: timm_adan()(params, no_prox=True, **options), through_a_file),
        (lambda params, **options: timm_adan()(params, **options), in_the_authors_form),
        (lambda params, **options: pytorch_optimizer.Adan(params, weight_decouple=True, **options), through_a_file),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_other_adans_state_continues(make, convert, restart):
    grads = torch.randn(10, 7, dtype=torch.float64)
    peer = make([torch.randn(7, dtype=torch.float64, requires_grad=True)], lr=0.01, weight_decay=0.1)
    ours = Adan([train(peer, grads[:5]).detach().clone().requires_grad_()])
    if restart and hasattr(peer, "restart_opt"):
        peer.restart_opt()
    ours.load_state_dict(convert(peer.state_dict()))
    torch.testing.assert_close(train(ours, grads[5:]), train(peer, grads[5:]), rtol=0, atol=1e-12)
    assert ours.param_groups[0]["fused"] is None


def test_unfit_state_changes_nothing():
    def state_of(make, *sizes, **options):
        optimizer = make([with_grad(torch.ones(size)) for size in sizes], **options)
        optimizer.step()
        return optimizer.state_dict()

    newer = state_of(Adan, 2)
    newer["param_groups"][0]["format_version"] += 1
    optimizer = Adan([with_grad([1.0, 2.0])], lr=0.5)
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    for message, state in {
        "shape": state_of(Adan, 3),
        "2 parameters": state_of(Adan, 2, 2),
        "newer surestep": newer,
        "three betas": state_of(torch.optim.Adam, 2),
        "caution": state_of(timm_adan(), 2, caution=True),
        "no optimizer state": {},
    }.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_identical(optimizer.state_dict(), before)


def test_load_hooks_see_the_state():
    optimizer, seen = Adan([with_grad([1.0])]), []
    optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1, 1]


def test_the_stored_version_1_continues():
    # Three steps with gradient 1 at lr 1e-3, from a bfloat16 weight of 1.
    param = torch.tensor([0.997], dtype=torch.bfloat16, requires_grad=True)
    optimizer = Adan([param], lr=1.0)
    optimizer.load_state_dict(torch.load(SAMPLES / "adan_state_v1.pt", weights_only=True))
    train(optimizer, [torch.ones(1)])
    assert optimizer.state[param]["step"] == 4
    assert optimizer.state[param]["master_weight"].item() == pytest.approx(0.996, abs=1e-6)
