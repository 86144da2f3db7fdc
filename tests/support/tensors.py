"""Builders, exact references and bitwise comparison."""

import decimal
import os
import subprocess
import sys
import textwrap

import torch

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
# Triton's interpreter is switched on for a whole process, and is slow: there, Triton is the only backend tested.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
CPU_BACKENDS = ["triton"] if INTERPRETING else ["torch", "numba"]


def with_grad(grad, dtype=None):
    grad = torch.as_tensor(grad, dtype=dtype)
    param = torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    param.grad = grad
    return param


def exact_norm(tensors):
    with decimal.localcontext(decimal.Context(prec=60)):
        return sum((decimal.Decimal(x) ** 2 for t in tensors for x in t.flatten().tolist()), decimal.Decimal(0)).sqrt()


def bits(tensor):
    return tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8).clone()


def assert_identical(actual, expected, path="value"):
    """Compare nested containers, and their tensors bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert torch.equal(bits(actual), bits(expected)), f"{path}: {actual} != {expected}"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_identical(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path}: {actual} != {expected}"


def run_python(code, **options):
    """Run code in a new interpreter and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()
