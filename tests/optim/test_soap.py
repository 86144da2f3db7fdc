import math

import pytest
import torch

from surestep import SOAP
from tests.optim.test_adan_state import train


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


@pytest.mark.parametrize("shape", [(6, 6), (5, 6), (6, 5), (1, 2), (8, 2, 2, 2)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-4)])
@pytest.mark.parametrize("options", [{}, {"betas": (0.8, 0.9), "weight_decay": 0.3, "eps": 0.1}], ids=str)
def test_it_follows_the_formula(backend, shape, dtype, tolerance, options):
    grads = torch.randn(11, *shape, dtype=dtype)
    expected = by_formula(grads, **options).view(shape).to(dtype)
    torch.testing.assert_close(from_ones(grads, **options), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("exponent", [-30, 30])
def test_any_magnitude_gives_the_same_update(exponent):
    grads = torch.randn(8, 5, 5)
    torch.testing.assert_close(from_ones(grads * 10.0**exponent, eps=0), from_ones(grads, eps=0), rtol=0, atol=1e-4)
