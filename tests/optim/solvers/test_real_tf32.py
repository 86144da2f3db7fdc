"""Apart from the other curve fits, because `make gpu-check` runs without SciPy."""

import pytest

from tests.support.tf32 import fit_curve


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_curve_fit_under_real_tf32(solver):
    assert max(fit_curve(solver, seed, device="cuda") for seed in range(8)) < 5e-3
