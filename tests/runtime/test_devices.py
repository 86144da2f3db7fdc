import logging
import math
import sys
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch

import surestep
from surestep import set_accelerator, set_gpu_device
from tests.support.steps import batches, build


@pytest.fixture
def host(monkeypatch):
    """Pretend to have some devices, and record what would be set."""
    calls = mock.Mock()
    monkeypatch.setattr(torch, "set_default_device", calls.default)
    monkeypatch.setattr(torch.cuda, "set_device", calls.current)
    monkeypatch.setattr(accelerate, "Accelerator", dict)

    def pretend(gpus=0, mps=False, **variables):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return calls

    return pretend


@pytest.mark.parametrize("gpuid", [1, "1", " CUDA:1\n", np.int64(1), torch.device("cuda:1")])
def test_a_cuda_gpu(host, gpuid):
    calls, device = host(gpus=2), torch.device("cuda:1")
    assert set_gpu_device(gpuid) == device
    assert calls.mock_calls == [mock.call.current(device), mock.call.default(device)]


@pytest.mark.parametrize(
    ("gpuid", "mps", "expected"), [(3, True, "mps"), ("cuda", False, "cpu"), ("MPS", False, "cpu")]
)
def test_a_fallback_says_why(host, gpuid, mps, expected):
    host(mps=mps)
    with pytest.warns(UserWarning, match=r"no CUDA|MPS is not available") as caught:
        assert set_gpu_device(gpuid) == torch.device(expected)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("gpuid", [None, " Cpu ", torch.device("cpu")])
def test_the_cpu_replaces_an_earlier_default(gpuid):
    torch.set_default_device("meta")
    assert set_gpu_device(gpuid) == torch.ones(1).device == torch.device("cpu")


@pytest.mark.parametrize(
    "gpuid", [2, "cuda:2", -1, "-1", 0.5, "0.5", 1.0, True, "", "gpu", "cuda:", "²", [0], torch.device("meta")]
)
def test_a_bad_id_sets_nothing(host, gpuid):
    calls = host(gpus=2)
    with pytest.raises(ValueError, match="gpuid"):
        set_gpu_device(gpuid)
    assert (set_gpu_device(" ACC"), calls.mock_calls) == (None, [])


def test_the_accelerators_defaults_and_overrides(host):
    host(WORLD_SIZE=4, LOCAL_WORLD_SIZE=4)
    options = set_accelerator(mixed_precision="bf16", kwargs_handlers=[accelerate.AutocastKwargs()])
    assert (options["cpu"], options["mixed_precision"], options["dataloader_config"].split_batches) == (
        True,
        "bf16",
        True,
    )
    assert options["kwargs_handlers"][1].find_unused_parameters
    options = set_accelerator(split_batches=False, kwargs_handlers=[own := accelerate.DistributedDataParallelKwargs()])
    assert (options["dataloader_config"].split_batches, options["kwargs_handlers"]) == (False, [own])


def test_processes_are_counted_per_node(host):
    host(gpus=2, WORLD_SIZE=16, LOCAL_WORLD_SIZE=2)
    assert "cpu" not in set_accelerator()
    host(gpus=2, LOCAL_WORLD_SIZE=3)
    with pytest.raises(ValueError, match=r"3 processes.*2 GPUs"):
        set_accelerator()
    assert set_accelerator(cpu=True)["cpu"]


def test_without_accelerate(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with caplog.at_level(logging.WARNING):
        assert set_accelerator() is None
    assert "pip install accelerate" in caplog.text


@pytest.mark.parametrize("name", ["Adan", "Adan unfused", "surestep.optim.solvers.bfgs.lbfgs.LBFGS"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_changed_defaults_do_not_matter(tmp_path, name, dtype):
    def run(step):
        reports = [step(*batch).as_dict() for batch in (good, bad, good)]
        step.save(tmp_path / "checkpoint")
        step.load(tmp_path / "checkpoint")
        return (
            repr(reports),
            step.explain(),
            surestep.clip_grad_norm_(step._training.modules[0].parameters(), 0.1, norm_type=3).item(),
        )

    good = batches(1)[0]
    bad = good[0] * math.nan, good[1]
    first, second = (
        build(name, loss_scale=surestep.AdaptiveScale(), spike_threshold="auto", local_norm=True) for _ in range(2)
    )
    expected = run(first)
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            assert run(second) == expected
    finally:
        torch.set_default_dtype(torch.float32)
