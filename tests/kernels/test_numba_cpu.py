import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from tests.support.tensors import FLOATS, assert_identical, run_python, with_grad


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)


def run(dtype, **options):
    generator = torch.Generator().manual_seed(0)
    params = [with_grad(torch.randn(size, generator=generator).to(dtype)) for size in (3, 300_001, 50_000)]
    optimizer = Adan(params, weight_decay=0.1, max_grad_norm=1.0, **options)
    optimizer.step()
    norm = clip_grad_norm_(params, 0.5)
    optimizer.step()
    return [norm, *(t for p in params for t in (p.detach(), p.grad, *optimizer.state[p].values()))]


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_do_not_depend_on_the_thread_count(dtype):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(run(dtype))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], results[:-1])


def test_numba_is_the_default_and_agrees_with_the_reference():
    assert kernels.backend_name(torch.device("cpu"), torch.float32) == "numba"
    torch.testing.assert_close(run(torch.float32), run(torch.float32, fused=False), rtol=1e-6, atol=1e-12)


def test_python_threads_may_overlap():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [torch.float32] * 8))
    assert_identical(results[1:], results[:-1])


def test_thread_count_survives_and_a_forked_child_works():
    printed = run_python(
        """
        import os, sys, torch, surestep
        assert not {"numba", "rich", "triton", "accelerate", "matplotlib"} & set(sys.modules)
        torch.set_num_threads(3)
        p = torch.zeros(10**6, requires_grad=True)
        p.grad = torch.ones(10**6)
        surestep.clip_grad_norm_(p, 500.0)
        if (child := os.fork()) == 0:
            os._exit(int(surestep.clip_grad_norm_(p, 1.0).item() != 500))
        print(torch.get_num_threads(), os.waitpid(child, 0)[1])
        """,
        env=os.environ | {"NUMBA_NUM_THREADS": "2"},
    )
    assert printed == "3 0"


def test_no_writable_cache_folder():
    printed = run_python(
        """
        import torch, surestep
        from numba.core import caching
        def refuse(self):
            raise PermissionError
        caching._CacheLocator.ensure_cache_path = refuse
        p = torch.zeros(2, requires_grad=True)
        p.grad = torch.tensor([3.0, 4.0])
        print(surestep.clip_grad_norm_(p, 1.0).item(), surestep.kernels.backend_name(p.device, p.dtype))
        """
    )
    assert printed == "5.0 numba"


def test_a_cache_that_is_full_or_damaged_costs_only_time(tmp_path):
    script = """
        import os, pathlib, resource, numba, torch, surestep
        cache = pathlib.Path(os.environ["NUMBA_CACHE_DIR"])
        p = torch.zeros(2, requires_grad=True)
        p.grad = torch.tensor([3.0, 4.0])
        clip = surestep.clip_grad_norm_
        for limit, emptied in ((4096, None), (-1, "*.nbi"), (-1, "*.nbc")):
            files = [] if emptied is None else list(cache.rglob(emptied))
            for file in files:
                file.write_bytes(b"")
            if os.fork() == 0:  # It has no kernel in memory, like a new process.
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
                print(clip(p, 1.0).item(), surestep.kernels.backend_name(p.device, p.dtype), flush=True)
                os._exit(0)
            os.wait()
            assert emptied is None or (files and all(file.stat().st_size for file in cache.rglob("*.nbi")))
        """
    assert run_python(script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).splitlines() == ["5.0 numba"] * 3


def test_freed_storage_is_an_error_and_no_crash():
    param = with_grad(torch.ones(100))
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        clip_grad_norm_(param, 1.0)


def test_an_unknown_backend_is_named(monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "cuda")
    with pytest.raises(ValueError, match="SURESTEP_BACKEND='cuda'"):
        clip_grad_norm_(with_grad([1.0]), 1.0)
