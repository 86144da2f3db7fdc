import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surestep import Muon, split_sequential
from surestep.cli.byte_model import byte_transformer
from surestep.kernels import orthogonal
from tests.optim.test_adan_state import SAMPLES, through_a_file, train
from tests.support.modes import host_reads
from tests.support.tensors import assert_identical, with_grad


def by_svd(grads, lr=0.02, weight_decay=0.1, momentum=0.95, nesterov=True, ns_steps=5):
    """Newton–Schulz maps each singular value by its polynomial. This starts from ones, in double precision."""
    grads = torch.as_tensor(grads).to(torch.promote_types(grads.dtype, torch.float64))
    weight, mean = torch.ones_like(grads[0]), 0
    for grad in grads.flatten(2):
        mean = momentum * mean + (1 - momentum) * grad
        left, values, right = torch.linalg.svd(momentum * mean + (1 - momentum) * grad if nesterov else mean, False)
        values = values / values.norm()
        for _ in range(ns_steps):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        move = 0.2 * math.sqrt(max(grad.shape)) * (left * values) @ right
        weight = weight * (1 - lr * weight_decay) - lr * move.view(weight.shape)
    return weight


def from_ones(grads, **options):
    return train(Muon([torch.ones_like(grads[0]).requires_grad_()], **{"lr": 0.02, **options}), grads).detach()


@pytest.mark.parametrize("shape", [(6, 6), (4, 20), (20, 4), (1, 5), (5, 3, 2, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex128])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.5, "ns_steps": 9}, {"ns_steps": 1}], ids=str)
def test_it_follows_the_formula(shape, dtype, options):
    grads, tolerance = torch.randn(4, *shape, dtype=dtype), 1000 * torch.finfo(dtype).eps
    expected = by_svd(grads, **options).to(dtype)
    torch.testing.assert_close(from_ones(grads, **options), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw", None])
@pytest.mark.parametrize("shape", [(16, 16), (8, 32), (32, 8)], ids=str)
def test_it_follows_torch_and_takes_its_state(adjust, shape):
    grads = torch.randn(6, *shape)
    theirs = torch.optim.Muon([torch.zeros(shape, requires_grad=True)], lr=0.02, adjust_lr_fn=adjust)
    ours = Muon([torch.zeros(shape, requires_grad=True)], lr=0.02, adjust_lr_fn=adjust)
    train(ours, grads[:3])
    later = Muon([train(theirs, grads[:3]).detach().clone().requires_grad_()])
    later.load_state_dict(theirs.state_dict())
    expected = train(theirs, grads[3:])
    for optimizer in (ours, later):  # torch multiplies in bfloat16.
        assert (train(optimizer, grads[3:]) - expected).norm() < 0.03 * expected.norm()
        torch.testing.assert_close(*(o.state_dict()["state"][0]["momentum_buffer"] for o in (optimizer, theirs)))


@pytest.mark.parametrize("shape", [(128, 128), (128, 512), (400, 128)], ids=str)
@pytest.mark.parametrize("rank", [2, 32, 128])
def test_the_rounding_error_in_bfloat16(monkeypatch, shape, rank):
    monkeypatch.setattr(orthogonal, "multiplies_bfloat16", lambda device: True)
    grads = torch.randn(1, shape[0], rank) @ torch.randn(rank, shape[1]) + torch.randn(shape) / 100
    theirs = torch.optim.Muon([torch.ones(shape, requires_grad=True)], lr=0.02, adjust_lr_fn="match_rms_adamw")
    errors = [(found - by_svd(grads)).norm().item() for found in (from_ones(grads), train(theirs, grads))]
    assert (
        0.01 * errors[1] < errors[0] < (1.2 if shape[0] == shape[1] else 3) * errors[1]
    )  # The Gram iteration rounds more.


@given(st.integers(-35, 37))
def test_any_magnitude_gives_the_same_update(exponent):
    grads = torch.randn(3, 4, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(from_ones(grads * 10.0**exponent), by_svd(grads).float(), rtol=0, atol=1e-5)


def test_the_largest_gradients_and_none_at_all():
    signs = torch.randn(3, 4, 4).sign()
    torch.testing.assert_close(from_ones(signs * 3.4e38), by_svd(signs).float(), rtol=0, atol=1e-4)
    assert_identical(from_ones(torch.zeros(2, 3, 3), weight_decay=0), torch.ones(3, 3))


def test_a_matrix_without_gradients_comes_to_rest():
    grads = torch.cat([torch.randn(1, 4, 4), torch.zeros(80, 4, 4)])
    assert_identical(*(from_ones(part, momentum=0.5, weight_decay=0) for part in (grads[:60], grads)))


def names(optimizer):
    lines = [line.strip().split(": ") for line in repr(optimizer).splitlines()]
    return {name for line in lines if line[0] == "Muon" for name in line[1].split(", ")}


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        self.pos_embed, self.mix = nn.Parameter(torch.ones(3, 4)), nn.Parameter(torch.ones(4, 4))
        self.stem, self.norm = nn.Conv2d(3, 4, 3), nn.LayerNorm([3, 4])
        self.attention, self.rnn = nn.MultiheadAttention(4, 2), nn.GRUCell(4, 4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))


def test_a_models_parameters_are_sorted():
    layers = ("attention_in.1", "attention_out", "feed_forward.1", "feed_forward.3")
    assert names(Muon(byte_transformer(8, 2, 2))) == {f"{i}.{layer}.weight" for i in (1, 2) for layer in layers}
    assert names(Muon(torch.compile(Vision(), backend="eager"))) == {
        *("mix", "classifier.0.weight", "stem.weight", "attention.in_proj_weight", "attention.out_proj.weight"),
        *("rnn.weight_ih", "rnn.weight_hh", "normed.parametrizations.weight.original1"),
    }


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_a_stages_last_layer_is_not_the_head(stages):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.Tanh(), nn.LayerNorm(2))
    optimizers = [Muon(stage) for stage in split_sequential(model, stages) if list(stage.parameters())]
    assert set().union(*map(names, optimizers)) == {"0.weight", "1.weight"}


def test_groups_override_the_sorting():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [{"params": model[0], "use_muon": False, "lr": 0.5}, {"params": model[2].weight, "use_muon": True}]
    optimizer = Muon([model, *groups])
    assert names(optimizer) == {"1.weight", "2.weight"} == names(copy.deepcopy(optimizer))
    assert [(len(group["params"]), group["lr"]) for group in optimizer.param_groups] == [
        (1, 1e-3),
        (2, 1e-3),
        (2, 0.5),
        (1, 1e-3),
    ]
    assert names(Muon(model.named_parameters())) == {"0.weight", "1.weight", "2.weight"}


@pytest.mark.parametrize(("make", "decay"), [(lambda model: model, 0), (lambda model: model.parameters(), 0.1)])
def test_the_rest_takes_adamw_under_one_norm(make, decay):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).double()
    nn.init.ones_(model[0].weight)
    twin, options = copy.deepcopy(model), {"lr": 0.02, "weight_decay": 0.1}
    ours = Muon(make(model), adamw_eps=0.1, max_grad_norm=1, **options)
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.02, betas=(0.9, 0.95), eps=0.1, weight_decay=decay)
    clipped = []
    for size in (1, 10, 0.1):
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = torch.randn_like(param) * size
            other.grad = param.grad.clone()
        nn.utils.clip_grad_norm_(twin.parameters(), 1)
        clipped.append(twin[0].weight.grad)
        ours.step(), theirs.step()
    torch.testing.assert_close(
        [model[0].bias, model[0].weight], [twin[0].bias, by_svd(torch.stack(clipped))], rtol=0, atol=1e-7
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_skip_reads_nothing_and_changes_no_bit_and_resuming_is_exact(backend, dtype):
    def made():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2)).to(
            dtype, memory_format=torch.channels_last
        )
        return model, Muon(model, lr=torch.tensor(0.02), max_grad_norm=1)

    (model, optimizer), (twin, resumed), data = made(), made(), torch.randn(3, 4, 2, 2, 2).to(dtype)

    def run(model, optimizer, batches):
        for x in batches:
            model.zero_grad()
            model(x).sum().backward()
            with host_reads() as reads:
                optimizer.step()
            assert reads == []
        return model.state_dict(), optimizer.state_dict()

    weights, state = through_a_file(run(model, optimizer, data[:1]))
    twin.load_state_dict(weights), resumed.load_state_dict(state)
    assert_identical(run(twin, resumed, [data[0] * math.nan, *data[1:]]), run(model, optimizer, data[1:]))


def test_small_updates_of_bfloat16_weights_add_up():
    grads = torch.randn(1, 4, 4).bfloat16().expand(200, 4, 4)
    torch.testing.assert_close(from_ones(grads, lr=5e-4).double(), by_svd(grads, lr=5e-4), rtol=0, atol=5e-3)


def test_running_out_of_memory_changes_nothing(monkeypatch):
    params = [with_grad(torch.ones(3)), with_grad(torch.eye(3))]
    optimizer = Muon([{"params": [param]} for param in params])
    monkeypatch.setattr(orthogonal, "_iterated", lambda *_: torch.empty(2**60))
    with pytest.raises(RuntimeError):
        optimizer.step()
    assert (any(param.any() for param in params), optimizer.state) == (False, {})


def test_sparse_gradients_and_an_open_autocast():
    grad = torch.randn(4, 3)
    with torch.autocast("cpu"):
        found = train(Muon([torch.ones(4, 3, requires_grad=True)], lr=0.02), [grad.to_sparse()])
    torch.testing.assert_close(found, by_svd(grad[None]).float())


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1},
        {"ns_steps": 0},
        {"adjust_lr_fn": "rms"},
        {"adamw_betas": (0.9,)},
        {"use_muon": True},
        {"betas": (0.9, 0.9)},
    ],
    ids=str,
)
def test_options_out_of_range(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Muon([{"params": [with_grad([1.0])], **options}])


def test_the_stored_version_1_continues():
    # One step with these gradients at lr 0.02, from ones.
    grads = torch.tensor([[[1.0, 2], [3, 4]], [[4, 0], [0, 1]]])
    optimizer = Muon([by_svd(grads[:1]).float().requires_grad_()])
    optimizer.load_state_dict(torch.load(SAMPLES / "muon_state_v1.pt", weights_only=True))
    torch.testing.assert_close(train(optimizer, grads[1:]), by_svd(grads).float())


def test_experts_are_orthogonalised_one_by_one():
    model = nn.ModuleDict({"experts": nn.ParameterDict({"up": torch.ones(3, 4, 6).double()}), "out": nn.Linear(4, 2)})
    stack, optimizer = model.experts.up, Muon(model, lr=0.02, adjust_lr_fn="original")
    grads = torch.randn(2, 3, 4, 6, dtype=torch.float64)
    apart = [torch.ones(4, 6, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    reference = Muon(apart, lr=0.02, adjust_lr_fn="original")
    for stack.grad in grads:
        for param, grad in zip(apart, stack.grad, strict=True):
            param.grad = grad
        optimizer.step()
        reference.step()
    torch.testing.assert_close(stack, torch.stack(apart))


def test_a_group_keeps_its_parameters_roles_and_a_blocks_head_is_no_head():
    blocks = [nn.ModuleDict({"sa_head": nn.Linear(4, 4)}) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(5, 4), *blocks, nn.Linear(4, 5))
    optimizer = Muon([model, {"params": nn.ModuleList(model[:2]).named_parameters(), "lr": 0.5}])
    assert names(optimizer) == {"1.sa_head.weight", "2.sa_head.weight"}
    assert sum(len(group["params"]) for group in optimizer.param_groups if group["lr"] == 0.5) == 3
