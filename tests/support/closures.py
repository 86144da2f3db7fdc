"""Small problems for optimizers that take a closure."""

import torch


def variable(values, dtype=torch.float64):
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_()


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


class Closure:
    """The usual closure around `loss()`. It records the loss and the flattened weights of every call."""

    def __init__(self, optimizer, loss):
        self.optimizer, self.loss = optimizer, loss
        self.losses, self.points = [], []

    def __call__(self):
        self.optimizer.zero_grad()
        self.points.append(torch.cat([p.detach().flatten() for g in self.optimizer.param_groups for p in g["params"]]))
        loss = self.loss()
        loss.backward()
        self.losses.append(loss.item())
        return loss


def minimize(optimizer, loss, steps=1):
    closure = Closure(optimizer, loss)
    for _ in range(steps):
        optimizer.step(closure)
    return closure
