"""What accelerators do otherwise, emulated on the CPU."""

import concurrent.futures
import contextlib
import math
import types

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
from torch import nn

from surestep import Adan, TrainStep
from surestep._torch import optimizers
from surestep.distributed import dtensors
from surestep.distributed.ranks import Ranks
from tests.support.steps import column, mean_output, one_weight


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_explain_keeps_backward_on_its_own_thread(monkeypatch):
    backward = torch.Tensor.backward

    def as_on_an_accelerator(*args):
        if not torch.autograd.is_multithreading_enabled():
            return backward(*args)
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()

        def run():
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                backward(*args)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    monkeypatch.setattr(torch.Tensor, "backward", as_on_an_accelerator)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Root())
    step = TrainStep(model, Adan(model.parameters()), mean_output)
    assert step(column(0)).overflow
    assert (step.explain().module, step.explain().phase) == ("1", "backward")


@torch.library.custom_op("emulated::_efficient_attention", mutates_args=())
def attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), torch.tensor([0.0, math.inf])


@torch.library.custom_op("emulated::_efficient_attention_backward", mutates_args=())
def attention_backward(grad: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    return grad.clone()


attention.register_autograd(
    lambda ctx, grad, _: attention_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_explain_passes_over_the_padding_of_attention():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Root())
    step = TrainStep(model, Adan(model.parameters()), lambda m, x: m[1](attention(m[0](x))[0]).sum())
    assert step(column(0)).overflow
    found = step.explain()
    assert (found.module, found.phase, found.bad_state) == ("1", "backward", None)


def test_an_older_torchs_fused_optimizers_are_not_trusted_to_skip_on_mps(late, monkeypatch):
    class Deaf(torch.optim.SGD):
        def step(self):
            vars(self)["found_inf"] = None
            super().step()

    monkeypatch.setattr(optimizers, "_SKIPS_ON_MPS", False)
    monkeypatch.setattr(nn.Parameter, "is_mps", True, raising=False)
    weight, step = one_weight(make=lambda params: Deaf(params, lr=0.1, fused=True))
    assert (step(column(math.nan)).skipped, weight) == (True, 1)


def test_an_offloaded_shard_is_computed_with_on_its_meshs_device(monkeypatch):
    monkeypatch.setattr(dtensors, "is_dtensor", lambda _: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    shard = types.SimpleNamespace(is_cpu=True, device_mesh=types.SimpleNamespace(device_type="cuda"))
    assert dtensors.compute_device(shard) == torch.device("cuda", 3)


@pytest.fixture
def nccl(monkeypatch):
    for name, answer in {"get_backend_config": "cuda:nccl", "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(dist, name, lambda _, answer=answer: answer)
    return Ranks(object(), torch.device("cuda", 1))


def test_objects_are_sent_from_the_models_gpu(nccl, monkeypatch):
    current, used = [0], []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(dist, "all_gather_object", lambda *_, **__: used.append(current[-1]))
    nccl.gather("name")
    assert (used, current) == ([1], [0])


def test_nccl_gets_no_tensor_on_the_cpu(nccl, monkeypatch):
    class OnGpu(torch.Tensor):
        pass

    def all_reduce(tensor, group):
        assert type(tensor) is OnGpu
        tensor.mul_(2)

    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor.clone().as_subclass(OnGpu), raising=False)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    assert nccl.total(torch.ones(2)).tolist() == [2, 2]


def test_a_compiled_backward_heeds_a_block_without_autocast():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, before = Exact(1, 1, bias=False), torch._functorch.config.backward_pass_autocast
    compiled = torch.compile(model, backend="aot_eager")
    step = TrainStep(compiled, Adan(model.parameters()), mean_output, precision="fp16", max_grad_norm=None)
    assert (step(column(1e5)).grad_norm, torch._functorch.config.backward_pass_autocast) == (1e5, before)
