"""Fit a small interatomic potential to the energies and forces of generated Lennard-Jones clusters.

    python examples/potential.py          # compiles first, which needs a C++ compiler
    python examples/potential.py --eager  # the same run without compiling

The forces are the energy's derivative, so the loss holds an `autograd.grad`. Every batch has another number of atoms
and pairs. Energies are in units of ε, and lengths in units of σ.
"""

import argparse
import math
import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

import surestep
from surestep import Loss

CUTOFF = 2.5


class Clusters(NamedTuple):
    """Several clusters as one graph. `pairs` holds each pair of neighbours in both directions."""

    positions: Tensor  # (atoms, 3)
    pairs: Tensor  # (2, pairs)
    cluster_of_atom: Tensor
    energies: Tensor
    forces: Tensor


def lennard_jones(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return one cluster's energy and forces."""
    positions = positions.clone().requires_grad_()
    attraction = torch.pdist(positions) ** -6
    energy = (4 * attraction * (attraction - 1)).sum()
    return energy.detach(), -torch.autograd.grad(energy, positions)[0]


def random_cluster(generator: torch.Generator) -> Tensor:
    """Return 4 to 16 atoms, shaken about the sites of a cubic lattice."""
    sites = torch.cartesian_prod(*[torch.arange(3.0)] * 3) * 1.2
    atoms = int(torch.randint(4, 17, (), generator=generator))
    chosen = sites[torch.randperm(len(sites), generator=generator)[:atoms]]
    return chosen + 0.2 * (torch.rand(atoms, 3, generator=generator) - 0.5)


def random_batch(count: int, generator: torch.Generator) -> Clusters:
    clusters = [random_cluster(generator) for _ in range(count)]
    energies, forces = zip(*map(lennard_jones, clusters), strict=True)
    positions = torch.cat(clusters)
    cluster_of_atom = torch.repeat_interleave(torch.tensor([len(cluster) for cluster in clusters]))
    are_neighbours = (torch.cdist(positions, positions) < CUTOFF) & (cluster_of_atom[:, None] == cluster_of_atom)
    pairs = are_neighbours.fill_diagonal_(False).nonzero().T.contiguous()
    return Clusters(positions, pairs, cluster_of_atom, torch.stack(energies), torch.cat(forces))


class Potential(nn.Module):
    """Each atom sums filters of its neighbours' distances, and a network turns the sums into its energy."""

    centres: Tensor

    def __init__(self, width: int = 32, radial: int = 16) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.9, CUTOFF, radial))
        self.filter = nn.Sequential(nn.Linear(radial, width), nn.SiLU(), nn.Linear(width, width))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, positions: Tensor, pairs: Tensor) -> Tensor:
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1, keepdim=True)
        envelope = (torch.cos(distances * (math.pi / CUTOFF)) + 1) / 2
        messages = self.filter(torch.exp(-40 * (distances - self.centres) ** 2)) * envelope
        sums = messages.new_zeros(len(positions), messages.size(1)).index_add(0, pairs[0], messages)
        return self.readout(sums)[:, 0]


def loss_fn(model: nn.Module, batch: Clusters) -> dict[str, Loss]:
    """Energies count by cluster and forces by component, which keeps both exact over micro-batches and ranks."""
    positions = batch.positions.detach().requires_grad_()
    per_atom = model(positions, batch.pairs)
    energies = torch.zeros_like(batch.energies).index_add(0, batch.cluster_of_atom, per_atom)
    forces = -torch.autograd.grad(per_atom.sum(), positions, create_graph=True)[0]
    return {
        "energy": Loss(sum=(energies - batch.energies).square().sum(), count=len(energies)),
        "force": Loss(sum=(forces - batch.forces).square().sum(), count=forces.numel()),
    }


def held_out_errors(step: surestep.TrainStep, batches: list[Clusters]) -> dict[str, float]:
    """Return the root mean square errors of the averaged weights."""
    with step.averaged():
        means = step.evaluate([(batch,) for batch in batches], grad=True)
    return {name: math.sqrt(means[name]) for name in ("energy", "force")}


def build_step(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int, *, compile: bool) -> surestep.TrainStep:
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return surestep.TrainStep(
        model, optimizer, loss_fn, max_grad_norm=1.0, scheduler=scheduler, ema=0.98, compile=compile
    )


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    """Return the held-out errors before and after training."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    generator = torch.manual_seed(0)
    model = Potential()
    held_out, batches = ([random_batch(8, generator) for _ in range(count)] for count in (10, 100))
    optimizer = surestep.SOAP(model.parameters(), lr=2e-2)
    step = build_step(model, optimizer, options.steps, compile=not options.eager)

    errors, seconds = [held_out_errors(step, held_out)], []
    for number in range(options.steps):
        start = time.perf_counter()
        step(batches[number % len(batches)])
        seconds.append(time.perf_counter() - start)
    errors.append(held_out_errors(step, held_out))

    for name in errors[0]:
        print(f"Held-out {name} error: {errors[0][name]:.3f} before, {errors[1][name]:.3f} after")
    print(f"{sum(seconds):.1f} s in all; the median step took {sorted(seconds)[len(seconds) // 2] * 1e3:.2f} ms")
    return errors


if __name__ == "__main__":
    main()
