"""What the simulated GPU cannot show, since it has the CPU's kernels: the quirks of CUDA's and MPS's own."""

import math

import torch
import torch._functorch.config
from torch import nn

from surestep import Adan, TrainStep
from surestep._torch import optimizers
from tests.support.steps import column, mean_output, one_weight


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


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


def test_an_older_torchs_fused_optimizers_are_not_trusted_to_skip_on_mps(gpu, monkeypatch):
    class Deaf(torch.optim.SGD):
        def step(self):
            vars(self)["found_inf"] = None
            super().step()

    monkeypatch.setattr(optimizers, "_SKIPS_ON_MPS", False)
    monkeypatch.setattr(nn.Parameter, "is_mps", True, raising=False)
    weight, step = one_weight(make=lambda params: Deaf(params, lr=0.1, fused=True))
    assert (step(column(math.nan)).skipped, weight) == (True, 1)


def test_a_compiled_backward_heeds_a_block_without_autocast():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, before = Exact(1, 1, bias=False), torch._functorch.config.backward_pass_autocast
    compiled = torch.compile(model, backend="aot_eager")
    step = TrainStep(compiled, Adan(model.parameters()), mean_output, precision="fp16", max_grad_norm=None)
    assert (step(column(1e5)).grad_norm, torch._functorch.config.backward_pass_autocast) == (1e5, before)
