import importlib.util
import re

import pytest
import torch

from surestep.kernels import backends, tensor_list
from surestep.runtime import readout
from tests.support.modes import NoFloat64
from tests.support.tensors import CPU_BACKENDS, INTERPRETING

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` runs without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--cuda-files", action="store_true", help="import only the test files that use the cuda marker")
    parser.addoption("--inductor", action="store_true", help="run all tests of compile=True on Inductor, slowly")


def pytest_ignore_collect(collection_path, config):
    """The other files may import development packages, which `make gpu-check` does without."""
    if config.getoption("--cuda-files") and collection_path.match("test_*.py"):
        return not re.search(r"mark\.cuda\b", collection_path.read_text(encoding="utf-8")) or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (INTERPRETING or not torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU, and Triton's interpreter off")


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


@pytest.fixture
def fresh_choices():
    """Choose backends as a new process would, and leave no choice behind."""

    def forget():
        for cached in (backends._load, backends._attempt, backends._choose):
            cached.cache_clear()
        backends._warned_about.clear()
        tensor_list._recent_plans.clear()

    forget()
    yield
    forget()


@pytest.fixture
def late(monkeypatch):
    """Treat the CPU like an accelerator, whose verdict the host reads one step late."""
    monkeypatch.setattr(readout, "_FREE_READS", frozenset())


@pytest.fixture(params=["at once", "late"])
def timing(request):
    if request.param == "late":
        request.getfixturevalue("late")
    return request.param


@pytest.fixture
def graphs(request):
    """Compile with a cheap backend. Yield a list of the graphs so far."""
    from tests.support.compiling import cheaply

    with cheaply(request.config.getoption("--inductor")) as found:
        yield found
