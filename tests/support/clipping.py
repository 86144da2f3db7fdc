"""Clipping checked in exact arithmetic, over a dtype's whole range."""

import math

import pytest
import torch

from surestep import clip_grad_norm_
from tests.support.tensors import assert_identical, exact_norm, with_grad


def exponent_range(dtype):
    info = torch.finfo(dtype)
    return math.frexp(info.tiny * info.eps)[1], math.frexp(info.max)[1]


def assert_clips_rightly(lists, limit, dtype):
    info = torch.finfo(dtype)
    params = [with_grad(values, dtype) for values in lists]
    before = [p.grad.clone() for p in params]
    norm = exact_norm(before)

    assert clip_grad_norm_(params, limit).item() == pytest.approx(float(norm), rel=1e-14, abs=1e-323)
    if norm <= limit:
        assert_identical([p.grad for p in params], before)
    else:
        exact = type(norm)
        expected = [float(exact(x) * exact(limit) / norm) for grad in before for x in grad.tolist()]
        found = [x for p in params for x in p.grad.tolist()]
        assert found == pytest.approx(expected, rel=4 * info.eps, abs=info.tiny * info.eps)
