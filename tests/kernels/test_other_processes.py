"""Runs of pytest that need a process of their own."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.tensors import INTERPRETING

pytestmark = pytest.mark.skipif(INTERPRETING, reason="this is that process")

DEVELOPMENT = "accelerate hypothesis lightning matplotlib pytorch_optimizer rich scipy timm transformers".split()  # noqa: SIM905


def run_pytest(request, *arguments, prelude="", **variables):
    code = f"import sys, pytest; {prelude}\nsys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "-q", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""} | variables
    run = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True, timeout=500
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_in_the_interpreter(request):
    paths = [f"tests/kernels/test_{name}.py" for name in ("table", "properties", "triton_results", "rules")]
    printed = run_pytest(request, "-m", "not cuda", *paths, SURESTEP_BACKEND="triton", TRITON_INTERPRET="1")
    assert "passed" in printed and "skipped" not in printed, printed


def test_gpu_check_finds_every_cuda_test_without_development_packages(request):
    hide = f"sys.modules.update(dict.fromkeys({DEVELOPMENT}))"
    printed = run_pytest(request, "--collect-only", "-m", "cuda", "--cuda-files", "tests", prelude=hide)
    marked = {item.nodeid for item in request.session.items if item.get_closest_marker("cuda")}
    assert marked <= set(printed.splitlines())
    assert "tests/gpu/" in printed
