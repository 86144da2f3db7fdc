"""Whole steps with `derivatives`, against nested autograd and against JAX, on one core in float32.

JAX is optional: `pip install jax optax`.
"""

import importlib.util
import math
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import surestep
from benchmarks.timing import duration, print_table, race

LR = 1e-3
JAX_MODES = ("forward", "reverse", "forward under vmap", "reverse under vmap")


class Problem(NamedTuple):
    widths: list[int]
    points: int
    orders: list
    residual: Callable


def burgers(u, u_t, u_x, u_xx):
    return u_t + u * u_x - 0.01 / math.pi * u_xx


def kuramoto_sivashinsky(u, u_t, u_x, u_xx, u_xxxx):
    return u_t + u * u_x + u_xx + u_xxxx


SECOND = [(), (1,), (0,), (0, 0)]
PROBLEMS = {
    "A 10-D Laplacian, 4×64, 1,024 points": Problem([10, *[64] * 4, 1], 1024, ["laplacian"], lambda total: total - 1),
    "Kuramoto–Sivashinsky, 4×64, 2,048 points": Problem(
        [2, *[64] * 4, 1], 2048, [*SECOND, (0, 0, 0, 0)], kuramoto_sivashinsky
    ),
    "Burgers, 4×20, 256 points": Problem([2, *[20] * 4, 1], 256, SECOND, burgers),
    "Burgers, 4×64, 4,096 points": Problem([2, *[64] * 4, 1], 4096, SECOND, burgers),
}


def set_up(problem):
    torch.manual_seed(0)
    layers = [nn.Linear(*problem.widths[:2])]
    for pair in zip(problem.widths[1:], problem.widths[2:], strict=False):
        layers += [nn.Tanh(), nn.Linear(*pair)]
    return nn.Sequential(*layers), 2 * torch.rand(problem.points, problem.widths[0]) - 1


def nested(model, x, *orders):
    """What a user writes by hand. No backward pass is taken twice."""
    x = x.detach().requires_grad_()
    u = model(x)[:, 0]
    gradients = {}

    def of(order):
        if order == "laplacian":
            return sum(of((column, column)) for column in range(x.shape[1]))
        if not order:
            return u
        if order[:-1] not in gradients:
            gradients[order[:-1]] = torch.autograd.grad(of(order[:-1]).sum(), x, create_graph=True)[0]
        return gradients[order[:-1]][:, order[-1]]

    return [of(order) for order in orders]


def torch_step(problem, differentiate, compile):
    model, x = set_up(problem)

    def loss_fn(model, x):
        return problem.residual(*differentiate(model, x, *problem.orders)).square().mean()

    optimizer = surestep.AdamW(model.parameters(), LR)
    step = surestep.TrainStep(model, optimizer, loss_fn, max_grad_norm=1.0, compile=compile)
    return lambda: float(step(x).loss)


def jax_step(problem, mode):
    import jax
    import jax.numpy as jnp
    import optax

    model, points = set_up(problem)
    weights = [(jnp.array(layer.weight.T.tolist()), jnp.array(layer.bias.tolist())) for layer in model[::2]]
    identity = jnp.eye(problem.widths[0])

    def network(weights, x):
        for matrix, bias in weights[:-1]:
            x = jnp.tanh(x @ matrix + bias)
        return (x @ weights[-1][0] + weights[-1][1])[..., 0]

    def along(function, direction):
        if mode.startswith("forward"):
            return lambda x: jax.jvp(function, (x,), (jnp.broadcast_to(direction, x.shape),))[1]
        return lambda x: jax.grad(lambda x: function(x).sum())(x) @ direction

    def of(function, order, x):
        if order == "laplacian":  # vmap over the columns and `jax.hessian` are both slower.
            return sum(of(function, (column, column), x) for column in range(len(identity)))
        for column in order:
            function = along(function, identity[column])
        return function(x)

    def loss_fn(weights, points):
        def residual(x):
            return problem.residual(*(of(lambda x: network(weights, x), order, x) for order in problem.orders))

        return jnp.mean((jax.vmap(residual) if mode.endswith("vmap") else residual)(points) ** 2)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR, weight_decay=0.01))

    @jax.jit(donate_argnums=(0, 1))
    def update(weights, state, points):
        loss, gradients = jax.value_and_grad(loss_fn)(weights, points)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, loss

    state = optimizer.init(weights)
    points = jnp.array(points.tolist())

    def step():
        nonlocal weights, state
        weights, state, loss = update(weights, state, points)
        return float(loss)

    return step


def row(name, seconds=15):
    problem = PROBLEMS[name]
    torch.compiler.reset()
    steps = {
        "nested": torch_step(problem, nested, False),
        "eager": torch_step(problem, surestep.derivatives, False),
        "compiled": torch_step(problem, surestep.derivatives, True),
    }
    modes = JAX_MODES if importlib.util.find_spec("jax") else ()
    steps |= {mode: jax_step(problem, mode) for mode in modes}
    losses = [[step() for _ in range(3)] for step in steps.values()]
    torch.testing.assert_close(losses, [losses[0]] * len(steps), rtol=1e-3, atol=0)
    times = race(steps, seconds=seconds)
    ratios = [f"{times['nested'] / times[key]:.2f}×" for key in ("eager", "compiled")]
    best = min(modes, key=times.get, default=None)
    peer = [f"{duration(times[best])}, {best}", f"{times[best] / times['compiled']:.2f}×"] if best else ["", ""]
    return name, duration(times["nested"]), *ratios, *peer


def main(names=PROBLEMS) -> None:
    torch.set_num_threads(1)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # JAX starts a thread for each core that it sees.
    header = ["Work", "Nested autograd", "`derivatives`", "Compiled", "JAX", "Compiled, against JAX"]
    print_table("The whole step", header, map(row, names))
    os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    main([name for name in PROBLEMS if any(part in name for part in sys.argv[1:] or [""])])
