import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from surestep import Adan, NonFiniteGradGuard, clip_grad_norm_
from surestep.kernels.reference import TorchKernels
from tests.ranks.common import mesh, whole, wrapped
from tests.support.tensors import with_grad


def spread(values, placements=None, on=None):
    grad = distribute_tensor(torch.as_tensor(values).clone(), on or mesh(), placements or [Shard(0)])
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    return param


def huge_gradients_with_an_empty_shard():
    model = wrapped(nn.Linear(4, 1, bias=False), "fsdp")
    model(torch.full((1, 4), 1e30)).sum().backward()
    with mock.patch.object(TorchKernels, "square_sums", side_effect=AssertionError("the slow path ran")):
        assert clip_grad_norm_(model.parameters(), 1.0).item() == pytest.approx(2e30)
    torch.testing.assert_close(whole(model.weight.grad), torch.full((1, 4), 0.5))


def mixed_tensors_count_once():
    other = DeviceMesh("cpu", list(range(dist.get_world_size())), mesh_dim_names=("other",))
    grid = mesh("dp", "tp")
    seconds = [
        lambda: with_grad([0.0, 12.0]),
        lambda: spread([0.0, 12.0], [Replicate()]),
        lambda: spread([0.0, 12.0], on=other),
        lambda: spread([0.0, 12.0], on=grid["dp"]),
        lambda: spread([0.0, 12.0], [Replicate(), Shard(0)], grid),
        lambda: spread([0.0, 12.0], [Shard(0), Shard(0)], grid),
    ]
    for second in seconds:
        for order, expected in ((2, 13), (1, 19), (math.inf, 12)):
            params = [spread([3.0, 4.0]), second()]
            norm = clip_grad_norm_(params, expected / 2, norm_type=order)
            assert (type(norm), norm.item()) == (torch.Tensor, pytest.approx(expected))
            assert torch.cat([whole(p.grad) for p in params]).tolist() == pytest.approx([1.5, 2, 0, 6])
    assert clip_grad_norm_(spread([3.0, 4.0]), 1.0, stable=False) == 5


def partial_gradients_are_added_before_squaring():
    param = spread([0.0, 0.0], [Replicate()])
    param.grad = DTensor.from_local(
        torch.tensor([3.0, 4.0]) * (dist.get_rank() == 0) + dist.get_rank() - (dist.get_world_size() - 1) / 2,
        mesh(),
        [Partial()],
    )
    assert clip_grad_norm_(param, 2.5) == 5
    optimizer = Adan([param], max_grad_norm=1.25)
    optimizer.step()
    assert whole(optimizer.state[param]["neg_pre_grad"]).tolist() == [-0.75, -1]


def every_rank_names_the_culprit():
    named, guard = {"fine": spread([1.0, 2.0]), "culprit": spread([1.0, math.nan])}, NonFiniteGradGuard()
    for order in (2, math.inf):
        guard.update(clip_grad_norm_(named.values(), 1.0, norm_type=order))
        with pytest.raises(RuntimeError, match=r"gradients:\n  culprit: shape \[2\]"):
            guard.raise_if_nonfinite(named.items)
    assert whole(named["fine"].grad).tolist() == [1, 2]


def fused_adan_on_shards():
    for dtype in (torch.float32, torch.bfloat16):
        grads = torch.randn(4, 5, 3).to(dtype)
        grads[1, 0, 0] = math.inf
        sharded, plain = spread(grads[0]), with_grad(grads[0])
        optimizers = [Adan([param], max_grad_norm=1.0, fused=True) for param in (sharded, plain)]
        with mock.patch.object(TorchKernels, "update_", side_effect=AssertionError("the slow path ran")):
            for grad in grads:
                sharded.grad, plain.grad, version = spread(grad).grad, grad, sharded._version
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.load_state_dict(optimizer.state_dict())
        torch.testing.assert_close(whole(sharded), plain.detach(), rtol=1e-6, atol=0)
        assert sharded._version > version
