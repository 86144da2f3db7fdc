import contextlib
import gc
import importlib.util
import re

import pytest
import torch

from surestep.kernels import backends, tensor_list
from tests.support.cuda import quick_kernels
from tests.support.tensors import CPU_BACKENDS

pytest_plugins = ["tests.simulator.plugin"]

gc.set_threshold(50_000)  # Python's default spends much of the suite's time on objects that live on.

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


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through all of torch, transformers and Lightning.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=CPU_BACKENDS)
def backend(request, monkeypatch):
    """Run the test once on each backend."""
    monkeypatch.setenv("SURESTEP_BACKEND", request.param)
    return request.param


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


_SIMULATED = pytest.param("cuda", marks=pytest.mark.simulated)


@pytest.fixture(params=["cpu", _SIMULATED])
def target(request):
    """Run the test on the CPU and on the simulated GPU. It moves its tensors there itself, as most scripts do."""
    with quick_kernels(request.param):
        yield request.param


@pytest.fixture
def device(target):
    """Run the test on the CPU and on the simulated GPU, as the default device. There the host reads one step late."""
    with torch.device(target) if target == "cuda" else contextlib.nullcontext():
        yield target


@pytest.fixture(params=[_SIMULATED])
def gpu(request):
    """Run the test with the simulated GPU as the default device."""
    with quick_kernels(), torch.device(request.param):
        yield request.param


@pytest.fixture
def like_mps(gpu):
    """Run the test on a simulated GPU that has no float64."""
    from tests.simulator.watch import without_float64

    with without_float64():
        yield


@pytest.fixture
def graphs(request):
    """Compile with a cheap backend. Yield a list of the graphs so far."""
    from tests.support.compiling import cheaply

    with cheaply(request.config.getoption("--inductor")) as found:
        yield found
