"""The float32 arithmetic that MPS runs."""

import pytest
import torch

from surestep import Adan, clip_grad_norm_
from tests.support.tensors import with_grad


@pytest.mark.parametrize(
    ("value", "count", "limit"),
    [(3e19, 4, 1.0), (3e-24, 4, 1e-30), (1e-44, 4, 1.0), (0.1, 10**7, 1.0), (3e38, 10**6, 1e-4), (1e13, 10**5, 1.0)],
)
@pytest.mark.parametrize("order", [2, 3])
def test_clip(like_mps, value, count, limit, order):
    param = with_grad(torch.full((count,), value))
    value = param.grad[0].item()
    true_norm = value * count ** (1 / order)
    norm = clip_grad_norm_(param, limit, norm_type=order)
    assert norm.item() == pytest.approx(torch.tensor(true_norm).item(), rel=2e-6, abs=0)
    assert param.grad[-1].item() == pytest.approx(value * min(1, limit / true_norm), rel=2e-6, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adan_matches_float64(like_mps, dtype):
    grads = (torch.randn(5, 100) * 1e30).to(dtype)

    def run(device):
        param = torch.ones(100, dtype=dtype, device=device, requires_grad=True)
        optimizer = Adan([param], lr=0.01, betas=(0.98, 0.92, 0.9999), weight_decay=0.1, max_grad_norm=1.0)
        for param.grad in grads.to(device):
            optimizer.step()
        return optimizer.state[param].get("master_weight", param)

    torch.testing.assert_close(run("cuda").cpu(), run("cpu"), rtol=1e-6, atol=0)
