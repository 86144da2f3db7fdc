import copy
import math
import pickle

import pytest
import pytorch_optimizer
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from surestep import SOAP, TrainStep
from tests.optim.test_adan_state import SAMPLES, through_a_file, train
from tests.support.compiling import whole_graphs
from tests.support.modes import host_reads
from tests.support.tensors import assert_identical, with_grad
from tests.support.tf32 import EmulatedTF32, tf32_allowed


def by_formula(grads, lr=0.02, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.0, precondition_frequency=3, limit=4096):
    """The paper's algorithm for one matrix or vector, from ones and in float64."""
    first, *grads = (grad.double().reshape(len(grad), -1) for grad in grads)
    sides = [side for side in (0, 1) if first.size(side) <= limit]
    weight, mean, square = torch.ones_like(first), torch.zeros_like(first), torch.zeros_like(first)

    def gram(grad, side):
        return (1 - betas[1]) * (grad.T @ grad if side else grad @ grad.T)

    factors = {side: gram(first, side) for side in sides}
    bases = [torch.eye(size, dtype=torch.float64) for size in first.shape]
    for side in sides:
        bases[side] = torch.linalg.eigh(factors[side]).eigenvectors.flip(1)
    for t, grad in enumerate(grads, 1):
        left, right = bases
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square = betas[1] * square + (1 - betas[1]) * (left.T @ grad @ right) ** 2
        direction = left.T @ mean @ right / (1 - betas[0] ** t) / ((square / (1 - betas[1] ** t)).sqrt() + eps)
        weight = weight * (1 - lr * weight_decay) - lr * left @ direction @ right.T
        for side in sides:
            factors[side] = betas[1] * factors[side] + gram(grad, side)
            if t % precondition_frequency == 0:
                order = (bases[side].T @ factors[side] @ bases[side]).diag().argsort(descending=True)
                square = square.index_select(side, order)
                bases[side] = torch.linalg.qr(factors[side] @ bases[side][:, order]).Q
    return weight


def from_ones(grads, **options):
    options = {"lr": 0.02, "precondition_frequency": 3, **options}
    return train(SOAP([torch.ones_like(grads[0]).requires_grad_()], **options), grads).detach()


def close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found.detach().double().view(expected.shape), expected, rtol=0, atol=tolerance)


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def stepped(optimizer, *grads):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else grad.to(param.dtype)
    optimizer.step()
    return params


@pytest.mark.parametrize("shape", [(6, 6), (5, 6), (1, 2), (8, 2, 2, 2)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-4)])
def test_it_follows_the_formula(backend, shape, dtype, tolerance):
    grads = torch.randn(11, *shape, dtype=dtype)
    for options in ({}, {"betas": (0.8, 0.9), "weight_decay": 0.3, "eps": 0.1}):
        close(from_ones(grads, **options), by_formula(grads, **options), tolerance)


@pytest.mark.parametrize("betas", [(0, 0), (0, 0.99999), (0.95, 0.999999)], ids=str)
def test_extreme_betas_follow_the_formula(backend, betas):
    grads = noise(25, 3, 3) / 10 + 1
    close(from_ones(grads, betas=betas), by_formula(grads, betas=betas), 1e-8)


def test_a_large_factor_is_updated_in_strips():
    grads = noise(4, 130, 130)
    close(from_ones(grads, eps=0.1, precondition_frequency=2), by_formula(grads, eps=0.1, precondition_frequency=2))


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (9, 9), (9, 1), (9,)], ids=str)
def test_a_long_side_is_not_rotated(shape):
    grads = noise(8, *shape)
    close(from_ones(grads, max_precondition_dim=4), by_formula(grads, limit=4))


@pytest.mark.parametrize("shape", [(), (7,), (1, 1), (0, 3)], ids=str)
def test_what_has_no_factor_takes_adam_after_the_first_call(shape):
    grads = noise(6, *shape)
    adam = torch.optim.AdamW([torch.ones_like(grads[0]).requires_grad_()], 0.02, (0.95, 0.95), weight_decay=0.1)
    close(from_ones(grads, weight_decay=0.1), train(adam, grads[1:]).detach())


def test_a_complex_number_is_two_columns():
    grads = noise(8, 6, 3, 2)
    close(torch.view_as_real(from_ones(torch.view_as_complex(grads)) + 1j), by_formula(grads))


def test_it_follows_pytorch_optimizer():
    """That one adds eps before the bias correction, and finds its bases in float32."""
    grads = noise(12, 6, 6)
    theirs = pytorch_optimizer.SOAP([torch.ones_like(grads[0]).requires_grad_()], 0.02, weight_decay=0, eps=0)
    theirs.param_groups[0]["precondition_frequency"] = 3
    close(from_ones(grads, eps=0), train(theirs, grads).detach(), 1e-5)


@settings(max_examples=8)
@given(absent=st.sets(st.tuples(st.integers(0, 8), st.integers(0, 4))))
def test_batched_parameters_go_their_own_ways(absent):
    grads = [noise(9, *shape) for shape in ((4, 4), (3,), (4, 4), (4, 5), (4, 4))]
    optimizer = SOAP([torch.ones_like(g[0]).requires_grad_() for g in grads], 0.02, precondition_frequency=3)
    for t in range(9):
        params = stepped(optimizer, *(None if t and (t, i) in absent else g[t] for i, g in enumerate(grads)))
    for i, (param, g) in enumerate(zip(params, grads, strict=True)):
        own = g[[t for t in range(9) if not (t and (t, i) in absent)]]
        close(param, by_formula(own, limit=5 if own.dim() > 2 else 0), 1e-9)


def test_a_group_cuts_a_flat_weight():
    shapes = [(3, 3), (3, 3), (2,), (0, 4), (3, 3), torch.Size([4, 2, 2])]
    sizes = list(map(math.prod, shapes))
    grads = noise(8, sum(sizes))
    found = train(
        SOAP([{"params": [torch.ones_like(grads[0]).requires_grad_()], "shapes": shapes}], 0.02, eps=1e-3), grads
    )
    for shape, weight, own in zip(shapes, found.split(sizes), grads.split(sizes, 1), strict=True):
        if all(shape):
            limit = 4 * (len(shape) > 1)
            close(weight, by_formula(own.view(8, *shape), eps=1e-3, precondition_frequency=10, limit=limit))


@pytest.mark.parametrize("exponents", [[-30] * 8, [30] * 8, [-30, -30, 0, 0, 30, 30, 30, 30], [20, 20] + [19] * 6])
@pytest.mark.parametrize("shape", [(4, 4), (5,)], ids=str)
def test_any_magnitude_follows_the_formula(backend, exponents, shape):
    grads = (noise(*shape, 8) * 10 ** torch.tensor(exponents).double()).movedim(-1, 0)
    close(from_ones(grads.float(), eps=0), by_formula(grads, eps=0, limit=4 * (len(shape) > 1)), 1e-4)


@pytest.mark.parametrize("exponent", [-290, 290])
def test_float64_gradients_may_be_as_large_as_it_allows(exponent):
    grads = noise(8, 4, 4)
    close(from_ones(grads * 10.0**exponent, eps=0), by_formula(grads, eps=0))


def test_the_factors_recover_from_a_spike():
    """At these betas, 1e30 fades within 100 steps."""
    grads = torch.cat([noise(1, 3, 3) * 1e30, noise(140, 3, 3)]).float()
    weight = torch.ones(3, 3, requires_grad=True)
    train(optimizer := SOAP([weight], betas=(0.1, 0.2)), grads)
    expected = sum(0.2**age * grad @ grad.T for age, grad in enumerate(grads.flip(0)[:20]))
    state = optimizer.state[weight]
    torch.testing.assert_close((state["left_factor_0"] * state["scale_0"] ** 2)[0].tril(), expected.tril())


@pytest.mark.parametrize("eps", [0, 1e-8])
@pytest.mark.parametrize("size", [1e-44, 1, 3e38])
def test_sparse_zero_and_extreme_gradients_make_bounded_steps(backend, eps, size):
    grads = torch.randn(12, 5, 4).sign() * (torch.rand(12, 5, 4) < 0.15) * size
    grads[[0, 4, 5, 10]] = 0
    assert (from_ones(grads, eps=eps, lr=1.0) - 1).abs().max() < 128
    assert (from_ones(grads * 0, eps=eps) == 1).all()


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_unchecked_bad_gradient_does_not_hide(step, value):
    grads = torch.randn(5, 3, 3)
    grads[step, 0, 0] = value
    assert from_ones(grads).isnan().any()


@pytest.mark.parametrize(("rows", "columns", "rank"), [(24, 2, 2), (1, 24, 1), (16, 16, 1)])
def test_rounding_does_not_pick_the_bases_of_singular_factors(rows, columns, rank):
    grads = noise(9, rows, rank) @ noise(9, rank, columns)
    close(from_ones(grads * (1 + 1e-16 * noise(*grads.shape)), eps=1e-4), from_ones(grads, eps=1e-4), 1e-8)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_and_columns_that_have_had_no_gradient_stay_put(dtype, first):
    """Such as an embedding's padding. Two rows join late, one of them too faintly to count in the factor."""
    grads = torch.randn(14, 9, 4, dtype=dtype)
    grads[0] *= first
    grads[:, [0, 3]] = grads[:, :, 1] = grads[:4, [4, 7]] = 0
    grads[:, 7] *= 1e-7
    assert_identical(from_ones(grads) == 1, (grads == 0).all(0))


@pytest.mark.parametrize("name", ["eigh", "qr"])
@pytest.mark.parametrize("raises", [True, False])
def test_a_failed_factorization_keeps_that_old_basis_alone(monkeypatch, name, raises):
    """The first matrix is known by its row of zeros."""
    grads = noise(5, 2, 3, 3)
    grads[:, 0, 0] = 0
    optimizer = SOAP([torch.ones_like(grad).requires_grad_() for grad in grads[0]], 0.02, precondition_frequency=3)
    before = torch.eye(3, dtype=torch.float64)[None]
    first = 0 if name == "eigh" else 3
    for step in grads[:first]:
        before = optimizer.state[stepped(optimizer, *step)[0]]["left_basis_0"].clone()
    real = getattr(torch.linalg, name)

    def failing(matrices):
        is_hit = (matrices[:, :, :1] == 0).any(1, keepdim=True)
        if raises and is_hit.any():
            raise torch.linalg.LinAlgError("It failed to converge.")
        result = real(matrices)
        result[name == "eigh"].masked_fill_(is_hit, math.nan)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, name, failing)
        params = stepped(optimizer, *grads[first])
    assert_identical(optimizer.state[params[0]]["left_basis_0"], before)
    for step in grads[first + 1 :]:
        stepped(optimizer, *step)
    assert params[0].isfinite().all()
    close(params[1], by_formula(grads[:, 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_a_skip_changes_no_bit_and_resuming_is_exact(backend, dtype):
    shapes = [(3, 2, 2, 2), (3,), (4, 4), (4, 4)]
    grads = [[torch.randn(shape) for shape in shapes] for _ in range(7)]
    bad = [grad * math.nan for grad in grads[0]]

    def made(values):
        params = [value.detach().to(dtype, copy=True) for value in values]
        params[0] = params[0].to(memory_format=torch.channels_last)
        lr = torch.tensor(0.02)
        return SOAP(
            [p.requires_grad_() for p in params], lr, weight_decay=0.1, precondition_frequency=3, max_grad_norm=1
        )

    clean, dirty = made(grads[0]), made(grads[0])
    for number, step in enumerate(grads):
        params = stepped(dirty, *bad)
        if number in (2, 3):
            saved = through_a_file(dirty.state_dict())
            (dirty := made(params)).load_state_dict(saved)
        assert_identical(stepped(dirty, *step), stepped(clean, *step))
    assert_identical(dirty.state_dict(), clean.state_dict())


def test_the_host_reads_only_for_new_bases(backend):
    optimizer = SOAP([torch.ones(3, 3, requires_grad=True)], precondition_frequency=4, max_grad_norm=1)
    reading = []
    for grad in torch.randn(10, 3, 3):
        with host_reads() as reads:
            stepped(optimizer, grad)
        reading.append(bool(reads))
    assert reading == [step % 4 == 0 for step in range(10)]


def test_a_new_plan_needs_no_read(backend):
    optimizer = SOAP([with_grad(torch.randn(3, 3)) for _ in range(2)], max_grad_norm=1)
    optimizer.step()
    optimizer.param_groups[0]["params"][1].grad = None
    with host_reads() as reads:
        optimizer.validate()
        optimizer.step()
    assert not reads


def test_it_unscales_clips_and_skips_for_a_grad_scaler():
    grads = noise(7, 4, 4)
    weight = torch.ones(4, 4, requires_grad=True)
    optimizer = SOAP([weight], 0.02, eps=0.1, precondition_frequency=3, max_grad_norm=4.0)
    scaler = torch.amp.GradScaler("cpu")
    for grad in (*grads[:3], grads[0] * math.inf, *grads[3:]):
        weight.grad = None
        scaler.scale((weight * grad).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    close(weight, by_formula([grad * min(1, 4 / grad.norm()) for grad in grads], eps=0.1), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_move_as_float32_ones_do(dtype):
    grads = (torch.randn(40, 4, 4) + 2).to(dtype)
    expected = from_ones(grads.float(), lr=3e-4)
    assert (expected - 1).abs().max() > 2**-8
    assert_identical(from_ones(grads, lr=3e-4), expected.to(dtype))


def test_tf32_autocast_inference_mode_and_sparse_gradients_change_no_bit():
    grads = torch.randn(6, 4, 4)
    optimizer = SOAP([torch.ones(4, 4, requires_grad=True)], 0.02, precondition_frequency=3)
    with tf32_allowed(), EmulatedTF32(), torch.autocast("cpu"):
        with torch.inference_mode():
            train(optimizer, grads[:2])
        found = train(optimizer, [grad.to_sparse() for grad in grads[2:]])
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert_identical(found, from_ones(grads))


def test_a_copy_goes_on_alike_and_an_entry_holds_only_its_own_memory():
    grads = torch.randn(6, 3, 4, 4)
    optimizer = SOAP([torch.ones(4, 4, requires_grad=True) for _ in range(3)], precondition_frequency=2)
    for step in grads[:3]:
        stepped(optimizer, *step)
    basis = copy.deepcopy(optimizer.state_dict()["state"][1]["left_basis_0"])
    assert basis.untyped_storage().nbytes() == basis.nbytes
    twins = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for step in grads[3:]:
        expected = stepped(optimizer, *step)
        for twin in twins:
            assert_identical(stepped(twin, *step), expected)


@pytest.mark.parametrize("saved_at", [1, 3])
def test_the_state_may_be_restored_in_place(backend, saved_at):
    grads = torch.randn(9, 3, 3)
    optimizer = SOAP([torch.ones(3, 3, requires_grad=True)], 0.02, precondition_frequency=3)
    weight = train(optimizer, grads[:saved_at])
    saved = copy.deepcopy([weight.detach(), optimizer.state[weight]])
    train(optimizer, grads[saved_at:5])
    weight.detach().copy_(saved[0])
    for key, value in saved[1].items():
        optimizer.state[weight][key].copy_(value)
    assert_identical(train(optimizer, grads[saved_at:]), from_ones(grads))


def test_a_batch_may_lose_a_member_in_inference_mode():
    grads = torch.randn(5, 3, 3)
    optimizer = SOAP([torch.ones(3, 3, requires_grad=True) for _ in range(2)], 0.02, precondition_frequency=3)
    stepped(optimizer, grads[0], grads[0])
    with torch.inference_mode():
        stepped(optimizer, grads[1], None)
    close(train(optimizer, grads[2:]), by_formula(grads), 1e-4)


def test_meta_and_lazily_conjugated_weights():
    optimizer = SOAP([torch.ones(3, 3, device="meta", requires_grad=True) for _ in range(2)], max_grad_norm=1)
    assert stepped(optimizer, *torch.ones(2, 3, 3, device="meta"))[0].is_meta
    grads = torch.randn(6, 4, 2, dtype=torch.complex128)
    weight = torch.ones_like(grads[0]).conj().requires_grad_()
    torch.testing.assert_close(train(SOAP([weight], 0.02, precondition_frequency=3), grads), from_ones(grads))


def test_the_state_follows_a_model_to_float64():
    grads = noise(8, 4, 4)
    weight = torch.ones(4, 4, requires_grad=True)
    train(optimizer := SOAP([weight], 0.02, precondition_frequency=3), grads[:2])
    weight.data = weight.data.double()
    close(train(optimizer, grads[2:]), by_formula(grads), 1e-4)
    (basis,) = optimizer.state[weight]["right_basis_0"]
    close(basis @ basis.T, torch.eye(4, dtype=torch.float64), 1e-14)


@whole_graphs
def test_a_compiled_step_learns_without_a_finding(graphs):
    model, x = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(32, 2)

    def loss_fn(model, x):
        return (model(x) - x[:, :1].sin()).square().mean()

    step = TrainStep(model, SOAP(model.parameters(), 0.01), loss_fn, compile=True, checks="raise", ema=0.5)
    losses = [step(x).loss for _ in range(100)]
    step.check()
    assert (len(graphs), losses[-1] < losses[0] / 50) == (1, True)


@pytest.mark.parametrize(
    "options",
    [
        {"betas": (0.9,)},
        {"precondition_frequency": 0},
        {"max_precondition_dim": 2.5},
        {"shapes": (2, 3)},
        {"shapes": [(2, 2)]},
        {"merge_dims": True},
    ],
    ids=str,
)
def test_options_out_of_range(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        SOAP([{"params": [with_grad(torch.ones(6))], **options}])


def test_shapes_that_are_set_later_are_checked():
    optimizer = SOAP([with_grad(torch.ones(8))])
    optimizer.param_groups[0]["shapes"] = [(2, 3)]
    with pytest.raises(ValueError, match="hold 6 elements"):
        optimizer.step()
    assert not optimizer.state


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    optimizer = SOAP([weight := with_grad(torch.randn(2, 3))])
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["state"][0]["left_basis_0"]
    with pytest.raises(ValueError, match="do not fit"):
        optimizer.load_state_dict(saved)
    (other := torch.optim.AdamW([weight])).step()
    with pytest.raises(ValueError, match="not SOAP's"):
        optimizer.load_state_dict(other.state_dict())
    optimizer.param_groups[0]["max_precondition_dim"] = 2
    with pytest.raises(ValueError, match="max_precondition_dim"):
        optimizer.step()
    assert_identical(optimizer.state_dict()["state"], before)


def test_the_stored_version_1_continues():
    # The first five of these gradients, from ones, at lr 0.02 and with a refresh in every third step.
    grads = (torch.arange(81.0) ** 2).sin().view(9, 3, 3)
    optimizer = SOAP([by_formula(grads[:5]).float().requires_grad_()])
    optimizer.load_state_dict(torch.load(SAMPLES / "soap_state_v1.pt", weights_only=True))
    close(train(optimizer, grads[5:]), by_formula(grads), 1e-5)
