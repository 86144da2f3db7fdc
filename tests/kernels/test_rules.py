"""Every rule on every fused backend, against torch operations. The optimizers' tests hold those to the formulas."""

import math

import pytest
import torch

from surestep.kernels import TensorList, Update, reference, rules
from surestep.kernels.reference import coding
from surestep.optim import state as states
from tests.support.tensors import INTERPRETING, assert_identical

BACKENDS = [
    "triton-cpu" if INTERPRETING else "numba-cpu",
    pytest.param("triton-cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu]),
]
CASES = [(rule, torch.bfloat16) for rule in rules.ALL[1:]]
CASES += [(rules.ADAMW, torch.float64), (rules.ADAMW, torch.float16), (rules.ADAMW_8, torch.float32)]
OPTIONS = rules.Options(0.01, 0.9, 0.95, 2**-7, 1e-8, 0.1, True)


def run(rule, weights, grads, device, fused):
    params, found = [weight.to(device, copy=True) for weight in weights], [{} for _ in weights]
    for param, state in zip(params, found, strict=True):
        states.prepare("It", rule, param, state, fused)
        state["step"] += not rule.counts_steps  # Another rule counts for it.
    verdict, results = reference.multiplier(torch.tensor(0.5, dtype=torch.float64, device=device)), []
    for step, skips in zip(grads, (0, 1, 0), strict=True):
        verdict[-1] = skips
        Update(rule, params, TensorList([g.to(device) for g in step], fused=fused), found).apply(OPTIONS, verdict)
        results.append(
            [{k: v.to("cpu", copy=True) for k, v in (s | {"w": p}).items()} for p, s in zip(params, found, strict=True)]
        )
    assert_identical(results[1], results[0])
    return results[-1]


def numbers(rule, state):
    state = states.decoded(rule, state) if rule.is_coded else dict(state)
    refinement = state.pop(rules.LOW_BITS, state.pop(rules.MASTER, None))
    return state if refinement is None else state | {"w": coding.refined(state["w"], refinement)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rule", "dtype"), CASES, ids=lambda value: getattr(value, "name", str(value)))
def test_a_fused_rule_agrees_with_torch_operations(monkeypatch, backend, rule, dtype):
    name, device = backend.split("-")
    monkeypatch.setenv("SURESTEP_BACKEND", name)
    weights = [torch.randn(size).to(dtype) for size in (0, 1, 300, 2**13 + 129)]
    reach = 3 if dtype == torch.float16 else 30
    grads = [
        [(torch.randn(len(w)) * torch.logspace(-reach, reach, len(w))).to(dtype) for w in weights] for _ in range(3)
    ]
    grads[1][2][0] = math.nan
    for step in grads:
        step[2][5:140] = 0
    for found, expected in zip(
        run(rule, weights, grads, device, True), run(rule, weights, grads, "cpu", False), strict=True
    ):
        found, expected = numbers(rule, found), numbers(rule, expected)
        # torch's square root can be off in the last bit, which now and then tips a rounding to 8 bits.
        tolerance = 4 * torch.finfo(expected["w"].dtype if rule.refinement else torch.float32).eps
        for key, values in expected.items():
            is_close = torch.isclose(
                found[key].double(), values.double(), rtol=tolerance, atol=tolerance / 16 * (key == "w")
            )
            assert (~is_close).sum() <= (len(weights[-1]) // 1000 if rule.is_coded else 0), key
