"""What the Triton kernels compile to, and how they are launched, seen through a mock driver."""

import re

import pytest
import torch

from surestep import Adan, clip_grad_norm_, kernels
from tests.support.modes import host_reads
from tests.support.operations import Operations
from tests.support.tensors import FLOATS, INTERPRETING, with_grad

pytest.importorskip("triton")
from surestep.kernels import rules, triton_gpu
from surestep.kernels.triton_gpu import tables
from tests.support.mock_gpu import MockDriver

pytestmark = pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")

CPU = torch.device("cpu")
STEP = ["square_sums", "assess", "start", "update"]
# Per element, a main loop's loads and stores of the stored type, then those of the compute type.
TRAFFIC = {"square_sums": (1, 0, 0, 0), "scale": (1, 1, 0, 0), "update": (2, 1, 4, 4)}


@pytest.fixture(scope="module")
def drivers():
    found = {architecture: MockDriver(architecture) for architecture in (80, 90)}
    for driver in found.values():
        with driver.active():
            for dtype in FLOATS:
                triton_gpu.load(CPU, dtype)
                triton_gpu.prepare(CPU, dtype, [1]).load_rule(rules.ADAN)
    return found


@pytest.fixture
def driver(drivers, fresh_choices, monkeypatch):
    """Send CPU tensors to kernels that do not run."""
    monkeypatch.setenv("SURESTEP_BACKEND", "triton")
    monkeypatch.setattr(triton_gpu, "refusal", lambda device, dtype: None)
    with drivers[90].active() as active:
        yield active


def compiled(driver, name, dtype):
    stored = triton_gpu._STORED[dtype]
    (kernel,) = (k for k in driver.compiled if k.name == name and next(iter(k.src.constants.values())) == stored)
    return kernel


def loop_with_vectors(ptx):
    """Return the loads and stores of the innermost loop around the vector loads."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE)}
    jumps = [(labels[match[1]], match.end()) for match in re.finditer(r"bra(?:\.uni)?\s+(\$\w+)", ptx)]
    body = min((ptx[start:stop] for start, stop in jumps if "ld.global.v" in ptx[start:stop]), key=len)
    return re.findall(r"\b(ld|st)\.global\S*?\.((?:v\d\.)?[bfsu]\d+)\s", body)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_with_wide_arguments(drivers, architecture):
    built = drivers[architecture].compiled
    assert sorted(k.name for k in built) == sorted(["add_chunks", "assess", "start", *[*TRAFFIC] * len(FLOATS)])
    for kernel in built:
        assert kernel.asm["cubin"]
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        assert set(kernel.src.signature.values()) <= {"i64", "fp64", "constexpr"}
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", TRAFFIC)
def test_the_main_loop_moves_128_bits_at_a_time(drivers, architecture, dtype, name):
    kernel = compiled(drivers[architecture], name, dtype)
    accesses = loop_with_vectors(kernel.asm["ptx"])
    assert {width for _, width in accesses} <= {"v4.b32", "v2.b64"}

    per_thread = list(kernel.src.constants.values())[-1] // (32 * kernel.metadata.num_warps)
    loads, stores, state_loads, state_stores = TRAFFIC[name]
    master = 4 if name == "update" and dtype.itemsize == 2 else 0
    for kind, stored, state in (("ld", loads, state_loads), ("st", stores, state_stores)):
        per_element = stored * dtype.itemsize + state * kernels.compute_dtype(dtype).itemsize + master
        assert 16 * sum(found == kind for found, _ in accesses) == per_thread * per_element


@pytest.mark.parametrize("architecture", [80, 90])
def test_arithmetic_rounds_as_on_the_cpu(drivers, architecture):
    for kernel in drivers[architecture].compiled:
        # `start` calls the float64 logarithm, which refines an approximation.
        assert not re.search(
            r"\.(approx|ftz|full)\S*\.f32" if kernel.name == "start" else r"\.(approx|ftz|full)\.", kernel.asm["ptx"]
        )
        if kernel.name in ("update", "scale"):  # ptxas fuses only operations without a rounding mode.
            assert not re.search(r"\b(fma\.\w+|mul|add|sub)\.f(32|64)", kernel.asm["ptx"])


@pytest.mark.parametrize("rule", rules.ALL[1:], ids=lambda rule: rule.name)
def test_every_other_rule_compiles_and_rounds_as_on_the_cpu(rule):
    dtypes = [torch.bfloat16, *([torch.float32] if rule in (rules.ADAMW, rules.ADAMW_8) else [])]
    with MockDriver(90).active() as driver:
        for dtype in dtypes:
            triton_gpu.prepare(CPU, dtype, [1]).load_rule(rule)
    assert len(driver.compiled) == len(dtypes)
    for ptx in (kernel.asm["ptx"] for kernel in driver.compiled):
        assert "ld.global.v" in ptx
        assert not re.search(r"\.(approx|ftz|full)\.|\b(fma\.\w+|mul|add|sub)\.f(32|64)", ptx)


def launches_of(call, driver):
    driver.launches.clear()
    with host_reads() as reads, Operations() as operations:
        call()
    assert reads == []
    return [name for name, programs in driver.launches if programs] + operations.names  # Loading runs none.


@pytest.mark.parametrize("count", [10, 10_000])
def test_a_step_takes_four_launches(driver, count):
    optimizer = Adan([with_grad(grad) for grad in torch.ones(count, 3)], lr=torch.tensor(0.1), max_grad_norm=1.0)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(1)
    optimizer.step()
    assert launches_of(optimizer.step, driver) == STEP


def test_launches_per_dtype_and_group(driver):
    def group(limit):
        return {"params": [with_grad([1.0], dtype) for dtype in FLOATS * 3], "max_grad_norm": limit}

    for groups in ([group(1.0)], [group(1.0), group(2.0)]):
        optimizer = Adan(groups)
        optimizer.step()
        assert len(launches_of(optimizer.step, driver)) <= 4 * len(FLOATS) * len(groups)


def test_addresses_are_uploaded_only_when_they_are_new(driver, monkeypatch):
    params = [with_grad(torch.ones(5)) for _ in range(3)]
    optimizer, turns = Adan(params, max_grad_norm=1.0), [torch.ones(5), torch.ones(5), params[0].grad]
    optimizer.step()
    monkeypatch.setattr(tables, "_cache", tables._Cache())  # Earlier tensors may have had the same addresses.
    optimizer.step()
    uploads = []
    for params[0].grad in turns * 2:
        uploads.append(launches_of(optimizer.step, driver).count("_to_copy"))
    assert uploads == [1, 1, 0, 0, 0, 0]
    clip_grad_norm_(params, 1.0)
    assert launches_of(lambda: clip_grad_norm_(params, 1.0), driver) == ["square_sums", "assess", "scale"]


def test_no_value_compiles_anything_again(driver):
    before = len(driver.compiled)
    for count, size in [(1, 1), (16, 16), (3, 20_001)]:
        params = [with_grad(torch.ones(size + 1)[1:]) for _ in range(count)]
        optimizer = Adan(params, max_grad_norm=count - 1, no_prox=count == 1, weight_decay=count - 1)
        for lr in (1, 0.0, 16, 1e-50, torch.tensor(0.1), torch.tensor(0.1).double(), torch.tensor(0.1).half()):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        clip_grad_norm_(params, size)
        kernels.TensorList([p.grad for p in params]).square_sums(per_tensor=True)
    assert {name for name, programs in driver.launches if programs} == {*STEP, "scale", "add_chunks"}
    assert len(driver.compiled) == before


def test_the_verdict_adds_a_bounded_number_of_rows(driver):
    backend = triton_gpu.prepare(CPU, torch.float32, [1_300_000_000, 2**33, *[1] * 10_000])
    assert backend._chunks.count == -(-1_300_000_000 // 2**13) + 2**20 + 10_000
    assert len(backend.square_sums(kernels.interface.Operands([], [16] * 10_002), per_tensor=False)) == 4096
