"""The error of a 4×64 physics-informed network after equal processor time on one core, on a flow and on a wave.

The whole takes half an hour. A part runs with, for example, `python -m benchmarks.pinn_wide wave SOAP 0`.
"""

import itertools
import math
import statistics
import sys
import time

import pytorch_optimizer
import torch
from torch import nn

import surestep
from benchmarks.timing import keep_freed_memory, print_table

SECONDS = 60
SEEDS = (0, 1, 2)
PI = math.pi


def gradient(value, points):
    return torch.autograd.grad(value.sum(), points, create_graph=True)[0].unbind(1)


class Flow:
    """Kovasznay's steady Navier–Stokes flow at Re = 40, on [-0.5, 1] × [-0.5, 1.5]. The error is the velocity's."""

    outputs = 3
    solver_points = 256

    def place(self, unit):
        return unit * torch.tensor([1.5, 2.0]) - 0.5

    def exact(self, points):
        x, y = points.unbind(1)
        rate = 20 - math.sqrt(400 + 4 * PI**2)
        decay = torch.exp(rate * x)
        u = 1 - decay * torch.cos(2 * PI * y)
        v = rate / (2 * PI) * decay * torch.sin(2 * PI * y)
        return torch.stack([u, v, (1 - decay**2) / 2], 1)

    def draw(self, count):
        """Points inside, points on the edge, and the solution there."""
        edge = torch.rand(4, count // 8, 2)
        for side, (column, end) in enumerate(itertools.product((0, 1), repeat=2)):
            edge[side, :, column] = end
        edge = self.place(edge.flatten(0, 1))
        return self.place(torch.rand(count, 2)), edge, self.exact(edge)

    def solution(self, model, points):
        return model(points)

    def by_hand(self, model, points):
        points = points.detach().requires_grad_()
        values = model(points).unbind(1)
        by_x, by_y = zip(*(gradient(value, points) for value in values), strict=True)
        laplacians = [gradient(by_x[i], points)[0] + gradient(by_y[i], points)[1] for i in range(2)]
        return values, by_x, by_y, laplacians

    def in_one_pass(self, model, points):
        return [each.unbind(1) for each in surestep.derivatives(model, points, (), (0,), (1,), "laplacian")]

    def equations(self, differentiate, model, inside):
        (u, v, _), (u_x, v_x, p_x), (u_y, v_y, p_y), laplacian = differentiate(model, inside)
        return [
            u * u_x + v * u_y + p_x - laplacian[0] / 40,
            u * v_x + v * v_y + p_y - laplacian[1] / 40,
            u_x + v_y,
        ]

    def loss(self, differentiate, model, inside, edge, known):
        equations = self.equations(differentiate, model, inside)
        return sum(each.square().mean() for each in equations) + 10 * (model(edge) - known).square().mean()

    def residuals(self, model, inside, edge, known):
        equations = surestep.PerRow(lambda rows: self.equations(self.in_one_pass, model, rows), inside)
        weight = math.sqrt(10 * len(inside) / known.numel())  # The sum of squares is then a multiple of `loss`.
        return [equations, surestep.PerRow(lambda rows, values: weight * (model(rows) - values), edge, known)]


class Wave:
    """u_tt = 4·u_xx on the unit square, from rest at sin πx + ½·sin 2πx. The conditions hold by construction."""

    outputs = 1
    solver_points = 768

    def place(self, unit):
        return unit

    def exact(self, points):
        x, t = points.split(1, 1)
        return torch.sin(PI * x) * torch.cos(2 * PI * t) + torch.sin(2 * PI * x) * torch.cos(4 * PI * t) / 2

    def draw(self, count):
        return (torch.rand(count, 2),)

    def solution(self, model, points):
        x, t = points.split(1, 1)
        start = torch.sin(PI * x) + torch.sin(2 * PI * x) / 2
        return start + torch.tanh(5 * t) ** 2 * torch.sin(PI * x) * model(4 * points - 2)

    def by_hand(self, model, points):
        points = points.detach().requires_grad_()
        u_x, u_t = gradient(self.solution(model, points), points)
        return gradient(u_x, points)[0], gradient(u_t, points)[1]

    def in_one_pass(self, model, points):
        return surestep.derivatives(lambda points: self.solution(model, points), points, (0, 0), (1, 1))

    def equation(self, differentiate, model, points):
        u_xx, u_tt = differentiate(model, points)
        return u_tt - 4 * u_xx

    def loss(self, differentiate, model, points):
        return self.equation(differentiate, model, points).square().mean()

    def residuals(self, model, points):
        return surestep.PerRow(lambda rows: self.equation(self.in_one_pass, model, rows), points)


class Clock:
    def __init__(self, seconds):
        self._seconds = seconds
        self._began = time.process_time()

    def share(self):
        return (time.process_time() - self._began) / self._seconds

    def anneal(self, optimizer, rate):
        """Yield until the time is up, with 100 steps of warm-up and then a linear decay."""
        for number in itertools.count(1):
            if (share := self.share()) >= 1:
                return
            optimizer.param_groups[0]["lr"] = rate * min(number / 100, 1 - share)
            yield


SOAP_POINTS = 256
SOAP_OPTIONS = {"lr": 3e-3, "betas": (0.95, 0.95), "precondition_frequency": 10, "weight_decay": 0.0}


def our_soap(problem, model, clock):
    optimizer = surestep.SOAP(model.parameters(), **SOAP_OPTIONS)
    step = surestep.TrainStep(model, optimizer, lambda *args: problem.loss(problem.in_one_pass, *args), compile=True)
    for _ in clock.anneal(optimizer, SOAP_OPTIONS["lr"]):
        step(*problem.draw(SOAP_POINTS))


def levenberg_marquardt(problem, model, clock):
    """It stops before an iteration that would end too late."""
    optimizer = surestep.LevenbergMarquardt(model.double().parameters(), max_iter=1)
    step = surestep.TrainStep(model, optimizer, problem.residuals)
    longest = 0
    while (share := clock.share()) + longest < 1:
        step(*[tensor.double() for tensor in problem.draw(problem.solver_points)])
        longest = max(longest, clock.share() - share)


def plain_loop(problem, model, optimizer, turns):
    for _ in turns:
        optimizer.zero_grad()
        problem.loss(problem.by_hand, model, *problem.draw(SOAP_POINTS)).backward()
        optimizer.step()


def peer_soap(problem, model, clock):
    optimizer = pytorch_optimizer.SOAP(model.parameters(), **SOAP_OPTIONS)
    plain_loop(problem, model, optimizer, clock.anneal(optimizer, SOAP_OPTIONS["lr"]))


def adam_then_lbfgs(problem, model, clock, points=1024):
    """In float32, L-BFGS stops early on its own rounding."""
    plain_loop(problem, model, torch.optim.Adam(model.parameters(), 1e-3, fused=True), range(1000))
    model.double()
    batch = [tensor.double() for tensor in problem.draw(points)]
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=20, **options)

    def closure():
        optimizer.zero_grad()
        loss = problem.loss(problem.by_hand, model, *batch)
        loss.backward()
        return loss

    while clock.share() < 1:
        optimizer.step(closure)


PROBLEMS = {"flow": Flow(), "wave": Wave()}
METHODS = {
    "SOAP": our_soap,
    "LevenbergMarquardt": levenberg_marquardt,
    "peer-SOAP": peer_soap,
    "Adam+L-BFGS": adam_then_lbfgs,
}


def measure(name, method, seed, seconds=SECONDS):
    """Return the relative L2 error on a 101 × 101 grid."""
    torch.set_num_threads(1)
    keep_freed_memory()
    torch.compiler.reset()
    torch.manual_seed(seed)
    problem = PROBLEMS[name]
    layers = [nn.Linear(*pair) for pair in itertools.pairwise([2, 64, 64, 64, 64, problem.outputs])]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
    model = nn.Sequential(*[each for layer in layers for each in (layer, nn.Tanh())][:-1])
    METHODS[method](problem, model, Clock(seconds))
    grid = problem.place(torch.cartesian_prod(*[torch.linspace(0, 1, 101, dtype=torch.float64)] * 2))
    exact = problem.exact(grid)[:, :2]
    return ((problem.solution(model.double(), grid)[:, :2] - exact).norm() / exact.norm()).item()


def main() -> None:
    def row(name, method):
        errors = [measure(name, method, seed) for seed in SEEDS]
        return [name, method, *(f"{error:.1e}" for error in [*errors, statistics.median(errors)])]

    rows = itertools.starmap(row, itertools.product(PROBLEMS, METHODS))
    print_table("Relative L2 error", ["Problem", "Method", *(f"Seed {seed}" for seed in SEEDS), "Median"], rows)


if __name__ == "__main__":
    name, method, seed = sys.argv[1:]
    print(name, method, seed, f"{measure(name, method, int(seed)):.2e}")
