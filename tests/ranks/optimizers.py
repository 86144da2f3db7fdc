import copy
import functools
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from surestep import SOAP, AdamW, Muon, PipelineStep, TrainStep
from surestep.optim import muon
from tests.ranks import common
from tests.ranks.common import language_model, mesh, on_model, text, token_loss, whole, wrapped
from tests.ranks.pipelines import own_stages
from tests.ranks.replicas import own_rows
from tests.support.tensors import assert_identical


def build(how, make, dtype=torch.float64, tied=False, model=None, **options):
    """Return a step, its modules, and a function that trains it on the batch with a given number."""
    model, grid = model or language_model(tied, dtype), mesh("pp", "dp") if how == "stages of ddp" else None
    if how in ("pipeline", "stages by hand", "stages of ddp"):
        modules = (
            [model[:3], model[3:]][dist.get_rank() :: 2]
            if "hand" in how
            else own_stages(model, line=grid and grid["pp"])
        )
        step = PipelineStep(modules, make(modules), token_loss, mesh=grid, **options)

        def train(n):
            x, y = own_rows(text(9, seed=n), grid["dp"]) if grid else text(9, seed=n)
            return step(x, target=y)

        return step, modules, train
    modules = [wrapped(model, how) if how else model]
    step = TrainStep(modules[0], make([model]), on_model(token_loss), **options)
    return step, modules, lambda n: step(*(own_rows(text(9, seed=n)) if how else text(9, seed=n)))


def muon_and_the_average_match_one_process(how, tied):
    make = functools.partial(Muon, lr=0.05, adamw_eps=0.1)
    (step, modules, train), (single, (reference,), train_single) = (
        build(each, make, tied=tied, ema=0.5, max_grad_norm=0.3) for each in (how, None)
    )
    with mock.patch.object(muon, "orthogonalise_", wraps=muon.orthogonalise_) as worker:
        reports = [train(n) for n in range(3)]
        counts = common.gathered(sum(len(call.args[0]) for call in worker.call_args_list))
        for n, report in enumerate(reports):
            common.assert_same_report(report, train_single(n))
    assert sum(counts) == 2 * 3 and (max(counts) == 3 or how not in ("ddp", "fsdp"))  # Each matrix on one rank.
    with step.averaged(), single.averaged():
        common.assert_same_weights(modules, reference, 1e-10)
        if isinstance(step, TrainStep):
            assert math.isclose(step.evaluate([text(4)])["loss"], single.evaluate([text(4)])["loss"])
    common.assert_same_report(train(3), train_single(3))
    common.assert_same_weights(modules, reference, 1e-10)


def any_placement_is_taken(name):
    make = Muon if name == "Muon" else functools.partial(SOAP, eps=1e-3, precondition_frequency=2)
    grid, generator = mesh("a", "b"), torch.Generator().manual_seed(0)
    placements = [(Shard(0), Replicate()), (Replicate(), Shard(1)), (Shard(0), Shard(1)), (Replicate(), Replicate())]
    shapes = [(5, 7), (1, 3), (6, 3, 2), (3, 3), (1, 1)]
    cases = [(torch.randn(3, *shape, generator=generator).double(), place) for shape in shapes for place in placements]
    plain = [values[0].clone().requires_grad_() for values, _ in cases]
    sharded = [nn.Parameter(distribute_tensor(values[0].clone(), grid, place)) for values, place in cases]
    optimizers = [make(params, lr=0.1, max_grad_norm=1) for params in (plain, sharded)]
    for index, factor in ((1, 1), (2, math.nan), (2, 1), (0, 1), (1, -1)):
        for one, other, (values, place) in zip(plain, sharded, cases, strict=True):
            one.grad = values[index] * factor
            other.grad = distribute_tensor(one.grad.clone(), grid, place)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(list(map(whole, sharded)), plain, rtol=0, atol=1e-12)


def muon_shares_work_under_plain_ddp():
    model, reference = wrapped(language_model(dtype=torch.float64), "ddp"), language_model(dtype=torch.float64)
    with mock.patch.object(muon, "orthogonalise_", wraps=muon.orthogonalise_) as worker:
        for each in (model, reference):
            on_model(token_loss)(each, *text(4))[0].backward()
            Muon(each).step()
    assert [len(call.args[0]) for call in worker.call_args_list] == [1, 2]
    common.assert_same_weights([model], reference, 1e-10)


def soap(modules):
    """The sides of length 7 have singular factors at first."""
    return SOAP(nn.ModuleList(modules).parameters(), lr=0.05, eps=1e-4, weight_decay=0.1, precondition_frequency=2)


def soap_matches_one_process(how, tied):
    (step, modules, train), (single, (reference,), train_single) = (
        build(each, soap, tied=tied, ema=0.5, max_grad_norm=0.3) for each in (how, None)
    )
    for n in range(6):
        common.assert_same_report(train(n), train_single(n))
    common.assert_same_weights(modules, reference, 1e-9)
    with step.averaged(), single.averaged():
        common.assert_same_weights(modules, reference, 1e-9)
    if tied:
        assert_identical(*common.gathered(next(p for p in modules[0].parameters() if p.shape == (7, 5)).cpu()))
    if how == "fsdp":
        own, unsharded = (each._training.optimizers[0].state_dict()["state"][0] for each in (step, single))
        held = common.gathered(own["left_basis_0"].to_local().numel())
        assert max(held) < sum(held) == unsharded["left_basis_0"].numel()


def soap_resumes_elsewhere(saved_as, loaded_as):
    path = f"soap-{saved_as}-{loaded_as}"
    source, _, train = build(saved_as, soap)
    _, (reference,), train_single = build(None, soap)
    for n in range(4):
        train(n), train_single(n)
    if saved_as or not dist.get_rank():
        source.save(path)
    dist.barrier()
    target, modules, go_on = build(loaded_as, soap, model=language_model(dtype=torch.float64, seed=1))
    target.load(path)
    for n in range(4, 7):
        train(n), go_on(n), train_single(n)
    common.assert_same_weights(modules, reference, 1e-9)
    if saved_as == loaded_as:
        assert_identical(*([whole(t) for t in each.state_dict()["model"].values()] for each in (source, target)))


def a_bfloat16_weight_of_one_row_resumes():
    for make in (AdamW, SOAP):
        weight = nn.Parameter(distribute_tensor(torch.ones(1, 3).bfloat16(), mesh(), [Shard(0)]))
        weight.grad = weight.detach().clone()
        source, target = make([weight]), make([weight])
        source.step(), source.step()
        target.load_state_dict(source.state_dict())
        assert_identical(*(each.state[weight]["low_bits"].to_local() for each in (source, target)))


def wide_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(7, 45), nn.Linear(45, 33), nn.Tanh(), nn.Linear(33, 7)).bfloat16()


def in_8_bits(modules):
    return AdamW(nn.ModuleList(modules).parameters(), lr=0.01, state_bits=8)


def eight_bits_resume_bit_for_bit(how):
    results = []
    for seed in (0, 1):
        step, modules, train = build(how, in_8_bits, model=wide_model(seed), ema=0.5)
        if seed:
            step.load(f"8-bits-{how}")
        else:
            train(0), train(1), step.save(f"8-bits-{how}")
        train(2), train(3)
        results.append([whole(t) for t in (*modules[0].state_dict().values(), *step.state_dict()["average"].values())])
    assert_identical(*results)


def moments(step):
    """Return the decoded moments and the averages, whole and by name."""
    optimizer = step._training.optimizers[0]
    (wide := AdamW(optimizer.param_groups[0]["params"])).load_state_dict(optimizer.state_dict())
    wide.param_groups[0].update(state_bits=32, lr=0.0, betas=(1 - 1e-12, 1 - 1e-12))
    for param in wide.param_groups[0]["params"]:
        param.grad = torch.zeros_like(param)
    wide.step()
    state = step.state_dict()
    return {
        name: [whole(wide.state[param][key]).float() for key in ("exp_avg", "exp_avg_sq")]
        + [whole(state["average"][name])]
        for name, param in zip(state["parameter_names"], wide.param_groups[0]["params"], strict=True)
    }


def eight_bits_reshard(saved_as, loaded_as):
    path = f"8-bits-{saved_as}-{loaded_as}"
    source, _, train = build(saved_as, in_8_bits, model=wide_model(), ema=0.5)
    train(0), train(1)
    if saved_as or not dist.get_rank():
        source.save(path)
    dist.barrier()
    target, _, go_on = build(loaded_as, in_8_bits, model=wide_model(1), ema=0.5)
    target.load(path)
    expected = {name: found for part in common.gathered(copy.deepcopy(moments(source))) for name, found in part.items()}
    for name, found in moments(target).items():
        assert all((a - b).norm() <= 0.05 * b.norm() for a, b in zip(found, expected[name], strict=True)), name
    assert math.isclose(go_on(2).loss, train(2).loss, rel_tol=0.02)
