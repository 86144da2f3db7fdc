import copy
import gc
import math
import weakref

import pytest
import pytorch_optimizer
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from surestep import Adan
from tests.support.modes import LargestAllocation, host_reads
from tests.support.tensors import FLOATS, assert_identical, with_grad


@pytest.fixture(params=[{"fused": True}, {"fused": False}, {"fused": False, "foreach": False}], ids=str)
def path(request):
    return request.param


def weight(value=1.0, dtype=torch.float32, size=1):
    return torch.full((size,), value, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("no_prox", [False, True])
@pytest.mark.parametrize("betas", [(0.98, 0.92, 0.99), (0.0, 0.0, 0.0)])
def test_it_matches_pytorch_optimizer(path, no_prox, betas):
    ours = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 3), (), (5,)]]
    theirs = copy.deepcopy(ours)

    def groups(params):
        return [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "lr": 0.03}]

    optimizers = (
        Adan(groups(ours), lr=0.01, betas=betas, no_prox=no_prox, **path),
        pytorch_optimizer.Adan(groups(theirs), lr=0.01, betas=betas, weight_decouple=no_prox),
    )
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5) for optimizer in optimizers]
    for _ in range(50):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


def test_a_late_first_gradient_moves_by_lr(path):
    early, late = with_grad([1.0]), weight(0.0)
    optimizer = Adan([early, late], lr=0.1, **path)
    for _ in range(999):
        optimizer.step()
    late.grad = torch.ones(1)
    optimizer.step()
    assert late.item() == pytest.approx(-0.1)


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)])
def test_small_updates_of_16_bit_weights_add_up(path, dtype, lr):
    param = weight(dtype=dtype)
    param.grad = torch.ones_like(param)
    optimizer = Adan([param], lr=lr, **path)
    for _ in range(100):
        optimizer.step()
    assert param == torch.tensor(1 - 100 * lr, dtype=dtype)
    with torch.no_grad():
        param.fill_(0)
    optimizer.step()
    assert param == torch.tensor(-lr, dtype=dtype)


@pytest.mark.parametrize(("grad", "eps", "expected"), [(0, 1e-8, 1), (1e-4, 1e-8, 0.875), (0, 0, 1)])
def test_float16_with_tiny_gradients(path, grad, eps, expected):
    param = weight(dtype=torch.float16)
    param.grad = torch.full_like(param, grad)
    Adan([param], lr=0.125, eps=eps, **path).step()
    assert param == expected


def test_one_huge_gradient_keeps_the_state_finite(path):
    param = with_grad([1e21])
    optimizer = Adan([param], **path)
    optimizer.step()
    assert param.item() == pytest.approx(-1e-3)
    assert all(value.isfinite() for value in optimizer.state[param].values())


def test_huge_gradients_are_clipped_over_all_groups(path):
    params = [with_grad(torch.full((64,), 1e19)) for _ in range(2)]
    optimizer = Adan([{"params": [param]} for param in params], max_grad_norm=1, **path)
    optimizer.step()
    for param in params:
        torch.testing.assert_close(optimizer.state[param]["neg_pre_grad"], torch.full((64,), -(128**-0.5)))
        torch.testing.assert_close(param.detach(), torch.full((64,), -1e-3))


def test_each_group_has_its_own_limit_and_all_skip_together(path):
    clipped, free = with_grad([3.0]), with_grad([4.0])
    optimizer = Adan([{"params": [clipped], "max_grad_norm": 1}, {"params": [free]}], **path)
    optimizer.step()
    clipped.grad.fill_(math.nan)
    optimizer.step()
    assert [-optimizer.state[p]["neg_pre_grad"].item() for p in (clipped, free)] == pytest.approx([0.6, 4])
    assert [optimizer.state[p]["step"] for p in (clipped, free)] == [1, 1]


@pytest.mark.parametrize("grad", [torch.tensor([1j]), torch.tensor([-1j]).conj()])
def test_complex_weights_move_along_the_gradient(path, grad):
    param = with_grad(grad)
    optimizer = Adan([param], lr=0.1, **path)
    optimizer.step()
    optimizer.step()
    assert param.item() == pytest.approx(-0.2j)


def test_sparse_gradients_act_like_dense_ones(path):
    layers = [torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=s) for s in (True, False)]
    for layer in layers:
        optimizer = Adan(layer.parameters(), max_grad_norm=1, **path)
        for rows in ([1, 1, 2], [0]):
            optimizer.zero_grad()
            layer(torch.tensor(rows)).sum().backward()
            optimizer.step()
    assert_identical(layers[0].weight, layers[1].weight)


def test_restart_makes_the_next_step_a_first_one(path):
    param = with_grad([1.0])
    optimizer = Adan([param], lr=0.5, **path)
    optimizer.step()
    optimizer.restart_opt()
    param.grad.fill_(-7)
    optimizer.step()
    assert param.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("limit", [0.0, 1.0])
def test_grad_scaler(path, unscale_first, limit):
    scaled, plain = weight(size=3), weight(size=3)
    optimizer, control = (Adan([param], max_grad_norm=limit, **path) for param in (scaled, plain))
    scaler = torch.amp.GradScaler("cpu")
    for factor in (math.inf, 1.0, math.nan, 3.0):
        scaled.grad = plain.grad = None
        scaler.scale(scaled.square().sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if math.isfinite(factor):
            (plain.square().sum() * factor).backward()
            control.step()
    assert_identical((scaled, optimizer.state[scaled]), (plain, control.state[plain]))


def test_closures_hooks_and_the_profiler():
    param, calls = weight(), []
    optimizer = Adan([param])

    def closure():
        (loss := param.sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=closure) == 1
    registrations = [
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ]
    for index, register in enumerate(registrations):
        with register(lambda *_, index=index: calls.append(index)):
            optimizer.step()
    assert calls == [0, 1, 2, 3]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#Adan.step" in [event.name for event in profile.events()]


def test_a_tensor_learning_rate_is_read_on_every_step(path):
    param, lr = with_grad([1.0]), torch.tensor(0.5)
    optimizer = Adan([param], lr=lr, **path)
    optimizer.step()
    lr.fill_(0.25)
    optimizer.step()
    assert param.item() == pytest.approx(-0.75)


@pytest.mark.parametrize(
    "options",
    [
        *({name: value} for name in ("lr", "eps", "weight_decay", "max_grad_norm") for value in (-1e-9, math.nan)),
        {"lr": math.inf},
        {"lr": torch.ones(2)},
        *({"betas": betas} for betas in [(1, 0, 0), (0, -0.1, 0), (0, 0, math.nan), (0.9, 0.99), 0.9]),
    ],
    ids=str,
)
def test_options_out_of_range(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Adan([weight()], **options)
    optimizer = Adan([weight()])
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": [weight()], **options})
    assert len(optimizer.param_groups) == 1


def test_fused_insists_before_anything_moves(monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "torch")
    first, second = with_grad([1.0]), with_grad([1.0])
    with pytest.raises(RuntimeError, match="fused=None"):
        Adan([{"params": [first]}, {"params": [second], "fused": True}]).step()
    assert first == 0


def test_a_weight_listed_twice_moves_once():
    param = with_grad([1.0])
    with pytest.warns(UserWarning, match="duplicate"):
        Adan([param, param], lr=0.5).step()
    assert param.item() == pytest.approx(-0.5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("foreach", [True, False])
def test_nothing_is_read_back(backend, device, foreach):
    params = [with_grad(torch.ones(3, dtype=dtype, device=device)) for dtype in FLOATS]
    optimizer = Adan(params, lr=torch.tensor(0.1, device=device), weight_decay=0.1, max_grad_norm=1, foreach=foreach)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(1, device=device), torch.zeros(1, device=device)
    with host_reads() as reads:
        optimizer.step()
        optimizer.step()
    assert reads == []
    assert all(optimizer.state[param]["step"].device.type == device for param in params)


def test_no_large_temporaries(path):
    optimizer = Adan([with_grad(torch.ones(1000, 1000))], max_grad_norm=1, **path)
    optimizer.step()
    with LargestAllocation() as largest:
        optimizer.step()
    assert largest.elements <= 2**16


def test_autograd_notices_the_update(path):
    param = with_grad([1.0])
    optimizer = Adan([param], **path)
    optimizer.step()
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].clone()
    optimizer.step()
    loss, versions = param.square().sum(), {key: value._version for key, value in optimizer.state[param].items()}
    optimizer.step()
    assert all(value._version > versions[key] for key, value in optimizer.state[param].items())
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def swap_data(tensor, change):
    tensor.data = change(tensor.data)


CHANGES = {
    "new weight storage": lambda param, state: swap_data(param, torch.clone),
    "new weight layout": lambda param, state: swap_data(param, lambda t: t.t().contiguous().t()),
    "new gradient layout": lambda param, state: swap_data(param.grad, lambda t: t.t().contiguous().t()),
    "shared memory": lambda param, state: [t.share_memory_() for t in (param, *state.values())],
    "new state storage": lambda param, state: swap_data(state["exp_avg"], torch.clone),
    "new state layout": lambda param, state: state.update(exp_avg=state["exp_avg"].t().contiguous().t()),
    "new state dtype": lambda param, state: state.update(exp_avg=state["exp_avg"].double()),
    "a plain step count": lambda param, state: state.update(step=int(state["step"])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensors_may_be_replaced_between_steps(change):
    grads, results = torch.randn(3, 4, 5), []
    for apply in (CHANGES[change], lambda *_: None):
        param = with_grad(grads[0])
        optimizer = Adan([param])
        optimizer.step()
        for grad in grads[1:]:
            param.grad = grad.clone()
            apply(param, optimizer.state[param])
            optimizer.step()
        results.append((param, optimizer.state[param]))
    # An odd layout goes through torch, whose square root can be off in the last bit.
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_model_may_change_dtype(dtype):
    model = torch.nn.Linear(3, 1, bias=False)
    optimizer = Adan(model.parameters(), lr=0.25)
    torch.nn.init.zeros_(model.weight)
    for current in (torch.float32, dtype):
        model.to(current).weight.grad = torch.ones(1, 3, dtype=current)
        optimizer.step()
    assert model.weight.flatten().tolist() == pytest.approx([-0.5] * 3)


def test_a_resized_weight_is_an_error_and_no_overrun():
    param = with_grad([1.0])
    optimizer = Adan([param])
    optimizer.step()
    param.data, param.grad = torch.zeros(1000), None
    param.grad = torch.ones(1000)
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()


def test_it_keeps_no_gradient_and_no_dropped_state_alive():
    param = with_grad(torch.ones(10))
    optimizer = Adan([param], max_grad_norm=1)
    optimizer.step()
    references = [weakref.ref(t.untyped_storage()) for t in (param.grad, optimizer.state[param]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_compiled_step():
    param = with_grad([1.0])
    step = torch.compile(Adan([param], lr=0.5).step, backend="eager")
    step()
    step()
    assert param.item() == pytest.approx(-1)


@pytest.mark.parametrize("fused", [None, False])
def test_repeated_indices_that_add_up_past_float32(fused):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.sparse_coo_tensor([[0, 0]], [3e38, 3e38], (2,), check_invariants=True)
    Adan([weight], lr=0.1, max_grad_norm=1.0, fused=fused).step()
    assert weight.tolist() == pytest.approx([-0.1, 0])


def test_a_wider_gradient_is_clipped_before_it_is_narrowed():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad_dtype = torch.float64
    weight.grad = torch.tensor([3e60, 4e60], dtype=torch.float64)
    (optimizer := Adan([weight], max_grad_norm=1.0)).step()
    assert optimizer.state[weight]["neg_pre_grad"].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("change", [{"lr": math.nan}, {"max_grad_norm": -1}, {"betas": (1, 0.9, 0.9)}, {"eps": -1}])
def test_options_that_were_changed_later_are_checked(change):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer = Adan([{"params": [weight]} for weight in weights])
    sum(weights).backward()
    optimizer.param_groups[1].update(change)
    with pytest.raises(ValueError, match="Invalid"):
        optimizer.step()
    assert weights == [0, 0]


def test_loading_under_inference_mode():
    weight = torch.zeros(1, requires_grad=True)
    weight.sum().backward()
    (optimizer := Adan([weight], lr=0.1, fused=False)).step()
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert weight.item() == pytest.approx(-0.2)
