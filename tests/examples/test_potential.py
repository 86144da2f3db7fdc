import pytest
import torch

from examples import potential
from tests.support.compiling import whole_graphs


def test_the_labels_follow_the_closed_form():
    energy, forces = potential.lennard_jones(torch.tensor([[0, 0, 0], [2 ** (1 / 6), 0, 0]], dtype=torch.float64))
    assert (energy.item(), forces.abs().max().item()) == pytest.approx((-1, 0), abs=1e-12)


@whole_graphs
def test_it_learns_and_compiles_once_for_all_sizes(graphs):
    before, after = potential.main(["--steps=300"])
    assert after["energy"] < before["energy"] / 10
    assert after["force"] < before["force"] / 2
    assert len(graphs) == 2  # The first batch's sizes, and then any.
