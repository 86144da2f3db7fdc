"""Nested autograd written the plain way, as the reference for `derivatives`."""

import itertools

import torch
from torch import nn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def mlp(*widths, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).double()


def by_nested_autograd(function, x, *orders):
    x = x.detach().requires_grad_()
    y = function(x)

    def of_scalar(value, order):
        if order == "laplacian":
            return sum(of_scalar(value, (column, column)) for column in range(x.shape[1]))
        for column in order:
            if not value.requires_grad:
                return torch.zeros_like(value)
            value = torch.autograd.grad(value.sum(), x, create_graph=True, materialize_grads=True)[0][:, column]
        return value

    columns = y.reshape(len(x), -1).unbind(1)
    return [torch.stack([of_scalar(column, order) for column in columns], 1).reshape(y.shape) for order in orders]


def weight_gradients(results, weights):
    loss = sum((index + 1) * result.square().mean() for index, result in enumerate(results))
    return torch.autograd.grad(loss, weights, materialize_grads=True)


def assert_agree(found, expected, weights):
    """The derivatives agree to rounding, and so do the gradients of a loss of them."""
    pairs = [*zip(found, expected, strict=True)]
    pairs += zip(weight_gradients(found, weights), weight_gradients(expected, weights), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11 * max(theirs.abs().max().item(), 1e-3))
