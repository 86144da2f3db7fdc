import importlib.util

import pytest
import torch

from surestep.kernels import backends
from tests.support.modes import NoFloat64
from tests.support.tensors import CPU_BACKENDS

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` runs without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=CPU_BACKENDS)
def backend(request, monkeypatch):
    """Run the test once on each backend."""
    monkeypatch.setenv("SURESTEP_BACKEND", request.param)
    return request.param


@pytest.fixture
def without_float64(monkeypatch):
    """Treat the CPU like MPS, and fail on any float64 tensor."""
    monkeypatch.setattr(backends, "_WITHOUT_FLOAT64", frozenset({"cpu"}))
    return NoFloat64
