import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
import torch

from surestep._torch import flags as private
from surestep.runtime.precision import full_precision
from tests.support.tf32 import EmulatedTF32, tf32_allowed

backends = torch.backends

SETTINGS = [
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest')",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.mkldnn.set_flags(_fp32_precision='tf32')",
]

# cuDNN's initial flags cannot be written back, so all this runs in a process of its own, and those cases come first.
SURVEY = """
import json, sys, torch
from torch import backends

PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
LEAVES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter

def attempt(getter):
    try:
        return getter()
    except RuntimeError:
        return "raises"

def read():
    old = [torch.get_float32_matmul_precision, torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
    return [get(*flag) for flag in LEAVES + PARENTS] + [attempt(getter) for getter in old]

def observe():
    '''What the getters say now and after later changes, which tells a stored value from an inherited one.'''
    seen = [read()]
    for parent in PARENTS:
        for value in ("ieee", "tf32", "none"):
            put(*parent, value)
            seen.append(read())
    for backend in ("cuda", "mkldnn"):
        put(backend, "matmul", "ieee")
    return [*seen, read()]

def prepare(settings):
    torch.set_float32_matmul_precision("highest")
    if any("cudnn.allow" in line or "cudnn.conv" in line or "cudnn.rnn" in line for line in settings):
        backends.cudnn.allow_tf32 = True
    for flag in PARENTS + [("cuda", "matmul")] + LEAVES[3:]:
        put(*flag, "none")
    for line in settings:
        exec(line)

before_import = read()
import surestep
from surestep.optim.solvers import LBFGS
from surestep.runtime.precision import full_precision
report = {"import": [before_import, read()], "cases": []}

for settings in json.loads(sys.argv[1]):
    prepare(settings)
    expected = observe()
    prepare(settings)
    with full_precision():
        inside = [*read(), backends.cudnn.allow_tf32]
    report["cases"].append({"settings": settings, "inside": inside, "expected": expected, "restored": observe()})
print(json.dumps(report))
"""


# `cudnn.flags()` writes the initial flags for good, so the block is compared with no block, in separate processes.
CUDNN_FLAGS = """
import contextlib, sys, torch
from surestep import full_precision

cudnn, getter = torch.backends.cudnn, torch._C._get_cudnn_allow_tf32
protected = sys.argv[1] == "protected"
with full_precision() if protected else contextlib.nullcontext():
    with cudnn.flags(enabled=False):
        assert not cudnn.enabled
    assert not protected or cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
assert torch._C._get_cudnn_allow_tf32 is getter is vars(type(cudnn))["allow_tf32"].getter
for parent in ("none", "ieee"):
    torch.backends.fp32_precision = parent
    with contextlib.suppress(RuntimeError):  # torch's own getter raises for some settings.
        print(cudnn.allow_tf32)
    print(cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
"""


def _output(script, argument):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, "-c", script, argument], env=environment, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def _writes_cudnn(settings):
    return any(name in line for line in settings for name in ("cudnn.allow", "cudnn.conv", "cudnn.rnn"))


@pytest.fixture(scope="module")
def survey():
    cases = sorted([(), *itertools.product(SETTINGS, repeat=2)], key=_writes_cudnn)
    return json.loads(_output(SURVEY, json.dumps(cases)))


def test_importing_changes_no_setting(survey):
    before, after = survey["import"]
    assert before == after


def test_every_mix_of_settings_becomes_ieee(survey):
    assert len(survey["cases"]) == 257
    for case in survey["cases"]:
        assert case["inside"] == ["ieee"] * 9 + ["highest", False, False, False], case["settings"]


def test_every_mix_of_settings_is_restored(survey):
    for case in survey["cases"]:
        assert case["restored"] == case["expected"], case["settings"]


def test_cudnn_flags_works_inside_and_leaves_what_it_would_outside():
    assert _output(CUDNN_FLAGS, "protected") == _output(CUDNN_FLAGS, "plain") != ""


def matmul_flag():
    return backends.cuda.matmul.fp32_precision


def test_products_are_exact():
    a = torch.randn(16, 16)
    exact = a @ a
    with tf32_allowed(), EmulatedTF32():
        assert not torch.equal(a @ a, exact)
        with full_precision():
            assert torch.equal(a @ a, exact)


def test_nests_and_survives_exceptions():
    with tf32_allowed():
        with pytest.raises(KeyError), full_precision():
            with pytest.raises(RuntimeError, match="mine"), full_precision():
                raise RuntimeError("mine")
            assert matmul_flag() == "ieee"
            raise KeyError
        assert matmul_flag() == "tf32"


def test_settings_made_inside_a_block():
    before = matmul_flag()
    with full_precision():
        backends.cuda.matmul.allow_tf32 = True
        with full_precision():
            assert matmul_flag() == "ieee"
        assert backends.cuda.matmul.allow_tf32
    assert matmul_flag() == before
    assert torch.get_float32_matmul_precision() == "highest"


def test_decorates_recursive_functions():
    @full_precision()
    def flags(depth):
        return [*(flags(depth - 1) if depth else []), matmul_flag()]

    with tf32_allowed():
        assert flags(2) == flags(2) == ["ieee"] * 3
        assert matmul_flag() == "tf32"


def test_suspends_autocast():
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with torch.autocast("cpu", torch.float16):
        with full_precision():
            assert layer(x).dtype == torch.float32
        assert layer(x).dtype == torch.float16


def test_an_inner_autocast_sees_new_weights():
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    with full_precision():
        for value in (1.0, 2.0):
            torch.nn.init.constant_(layer.weight, value)
            with torch.autocast("cpu"):
                assert layer(x).item() == value


def test_threads_may_leave_in_the_order_they_entered():
    entered, first_left = threading.Event(), threading.Event()
    seen = []

    def second():
        with full_precision():
            entered.set()
            first_left.wait(10)
            seen.append(matmul_flag())

    with tf32_allowed():
        thread = threading.Thread(target=second)
        with full_precision():
            thread.start()
            entered.wait(10)
        first_left.set()
        thread.join()
        assert [*seen, matmul_flag()] == ["ieee", "tf32"]


def test_many_threads():
    seen = set()

    def work():
        for _ in range(300):
            with full_precision():
                seen.add(matmul_flag())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with tf32_allowed():
            threads = [threading.Thread(target=work) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert (seen, matmul_flag()) == ({"ieee"}, "tf32")
    finally:
        sys.setswitchinterval(interval)


def test_private_flags_are_the_public_ones():
    with full_precision():
        private.set_precision(("cuda", "matmul"), "tf32")
        assert private.get_precision(("cuda", "matmul")) == matmul_flag() == "tf32"
        for allow in (True, False):
            private.set_cudnn_allow_tf32(allow)
            assert private.get_cudnn_allow_tf32() is backends.cudnn.allow_tf32 is allow
    assert hasattr(torch._C, "_set_onednn_allow_tf32")
    assert {"cpu", "cuda", "mps", "xpu"} <= set(private.autocast_device_types())
