import importlib.metadata
import itertools
import json
import os
from pathlib import Path

import pytest
import torch

from surestep import full_precision
from surestep._torch.flags import set_precision
from surestep.cli import checks, examination, main
from surestep.kernels.numba_cpu import NumbaKernels, loops
from surestep.kernels.numba_cpu.update import loops_for
from surestep.kernels.rules import ADAN

backends = torch.backends


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND", raising=False)
    monkeypatch.setattr(examination, "_devices", lambda: [torch.device("cpu")])

    def doctor():
        code = main(["doctor", "--json"])
        found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert code == (0 if found["ok"] else 1)
        return found

    return doctor


@pytest.fixture
def float32_only(monkeypatch):
    monkeypatch.setattr(examination, "_DTYPES", (torch.float32,))


def fields_of(value):
    if isinstance(value, list):
        return set().union(*map(fields_of, value))
    items = value.items() if isinstance(value, dict) else ()
    return {(key, *path) for key, item in items for path in [(), *fields_of(item)]}


def test_a_healthy_machine_passes_and_its_kernels_are_compiled(doctor):
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    found = doctor()
    assert found["ok"]
    sample = json.loads((Path(__file__).parents[1] / "samples" / "doctor_v1.json").read_text())
    assert (found["version"], fields_of(sample) - fields_of(found)) == (sample["version"], set())
    assert (found["versions"]["torch"], found["threads"]["torch"]) == (torch.__version__, threads)
    dtypes = ["float64", "float32", "bfloat16", "float16"]
    assert [(row["dtype"], row["backend"]) for row in found["backends"]] == [(dtype, "numba") for dtype in dtypes]
    checked = {(row["dtype"], row["backend"]) for row in found["kernels"]}
    assert checked == set(itertools.product(dtypes, ["torch", "numba"])) - {("float64", "torch")}
    assert 1e-8 < found["matmul"][0]["error"] < 1e-6
    assert all(form.signatures for form in loops_for(ADAN, torch.float16)[: found["threads"]["numba"]])
    for forms in (loops.SQUARE_SUMS, loops.SCALE):
        assert all(len(form.signatures) >= len(dtypes) for form in forms[: found["threads"]["numba"]])
    assert "SURESTEP_BACKEND" not in os.environ
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_text_says_which_backend_and_why(float32_only, monkeypatch, capsys):
    def version(package, real=importlib.metadata.version):
        return real("no such package" if package == "accelerate" else package)

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setenv("SURESTEP_BACKEND", "torch")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    for expected in ("cpu float32: torch (SURESTEP_BACKEND asks", "cpu float32 numba: ok", "all checks passed"):
        assert expected in printed
    assert "accelerate" in printed.partition("Not installed")[2].splitlines()[0]
    assert os.environ["SURESTEP_BACKEND"] == "torch"


def test_an_unknown_backend_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("SURESTEP_BACKEND", "fortran")
    assert main(["doctor", "--json"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines()), "names no backend" in printed.err) == ("", 1, True)


def _noisy_crash(*_):
    print("a compiler's chatter")
    raise RuntimeError("illegal\ninstruction")


def _never_skips(self, params, grads, state, options, verdict, update_=NumbaKernels.update_):
    update_(self, params, grads, state, options, verdict * torch.tensor([1, 1, 1, 0]))


def _slightly_off(self, params, grads, state, options, verdict, update_=NumbaKernels.update_):
    update_(self, params, grads, state, options._replace(lr=options.lr * 1.0001), verdict)


@pytest.mark.parametrize(
    ("kernel", "broken", "problem"),
    [
        ("scale_", lambda *_: None, "clipping is off"),
        ("update_", _never_skips, "update is off by inf"),
        ("update_", _slightly_off, "update is off"),
        ("square_sums", _noisy_crash, "RuntimeError: illegal instruction"),
    ],
)
def test_a_broken_kernel_fails(doctor, float32_only, monkeypatch, capsys, kernel, broken, problem):
    monkeypatch.setattr(NumbaKernels, kernel, broken)
    found = doctor()
    (failed,) = (row for row in found["kernels"] if not row["ok"])
    assert (found["ok"], failed["backend"], problem in failed["problem"]) == (False, "numba", True)
    assert main(["doctor"]) == 1
    assert "SURESTEP_BACKEND=torch" in capsys.readouterr().out


@pytest.mark.parametrize("obeys_the_flag", [True, False])
def test_the_matmul_error_is_measured(doctor, float32_only, monkeypatch, obeys_the_flag):
    def product(left, right):
        if backends.cuda.matmul.fp32_precision == "tf32" or not obeys_the_flag:
            left, right = left.half().float(), right.half().float()  # As many mantissa bits as TF32.
        return torch.mm(left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", product)
    with full_precision():
        backends.cuda.matmul.allow_tf32 = True
        found = doctor()
    assert (found["tf32"], found["ok"]) == (True, obeys_the_flag)
    assert 1e-4 < found["matmul"][0]["error"] < 1e-3
    assert (found["matmul"][0]["full_precision_error"] < 1e-6) == obeys_the_flag


def test_flags_are_read_in_every_mix_of_old_and_new_settings():
    # Each with what it makes CUDA's matmul flag, if it writes that flag itself.
    settings = {
        "torch.set_float32_matmul_precision('high')": "tf32",
        "torch.set_float32_matmul_precision('medium')": "tf32",
        "backends.cuda.matmul.allow_tf32 = True": "tf32",
        "backends.cuda.matmul.allow_tf32 = False": "ieee",
        "backends.cuda.matmul.fp32_precision = 'tf32'": "tf32",
        "backends.cuda.matmul.fp32_precision = 'ieee'": "ieee",
        "backends.mkldnn.matmul.fp32_precision = 'bf16'": None,
        "backends.cudnn.allow_tf32 = True": None,
        "backends.cudnn.conv.fp32_precision = 'ieee'": None,
        "backends.fp32_precision = 'tf32'": None,
    }
    for pair in itertools.permutations(settings, 2):
        with full_precision():  # It puts the flags back afterwards.
            for flag in (("generic", "all"), ("cuda", "all"), ("cuda", "matmul")):
                set_precision(flag, "none")
            exec("\n".join(pair))
            inherited = "tf32" if "backends.fp32_precision = 'tf32'" in pair else "ieee"
            found = examination.float32_precision()
            assert found["cuda.matmul"] == (settings[pair[1]] or settings[pair[0]] or inherited), pair
            assert checks.check_matmul(torch.device("cpu"))["ok"], pair
            assert examination.float32_precision() == found


def test_a_device_that_does_not_work_is_a_finding():
    assert "meta" in checks.check_matmul(torch.device("meta"))["problem"]


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_the_gpu_is_checked(capsys):
    assert main(["doctor", "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)["kernels"]
    assert {row["backend"] for row in checked if row["device"] == "cuda:0"} == {"torch", "triton"}
