import math

import pytest
import torch

from surestep import NonFiniteGradGuard, clip_grad_norm_, raise_nonfinite_gradient_norm
from tests.support.modes import host_reads
from tests.support.tensors import with_grad


def never_called():
    pytest.fail("the accessor ran without a fault")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_the_error_names_the_culprit_alone(poison):
    named = {"culprit": with_grad([[poison]]), "bystander": with_grad([1e38, 3e38]), "unused": torch.ones(1)}
    guard = NonFiniteGradGuard()
    guard.update(clip_grad_norm_(named.values(), 1.0))
    with pytest.raises(RuntimeError, match=r"culprit: shape \[1, 1\]") as error:
        guard.raise_if_nonfinite(named.items)
    assert "bystander" not in str(error.value)


def test_it_remembers_the_first_bad_update_and_resets():
    guard = NonFiniteGradGuard()
    guard.raise_if_nonfinite(never_called)
    for _ in range(2):
        for norm in (1.0, torch.ones(1), torch.tensor(math.inf), math.nan, torch.tensor(1e300, dtype=torch.float64)):
            guard.update(norm)
        with pytest.raises(RuntimeError, match=r"update 3 of 5.*earlier step in the checkpoint interval.*reduction"):
            guard.raise_if_nonfinite({"fine": with_grad([1.0])}.items)
        guard.update(1.0)
        guard.raise_if_nonfinite(never_called)


def test_only_the_check_reads_and_only_once():
    guard = NonFiniteGradGuard()
    NonFiniteGradGuard().update(torch.ones((), device="meta"))
    with host_reads() as reads:
        for _ in range(3):
            guard.update(torch.ones(()))
        assert reads == []
        guard.raise_if_nonfinite(never_called)
    assert len(reads) == 1


def test_a_called_accessor_is_refused_before_it_matters():
    with pytest.raises(TypeError, match="without calling"):
        NonFiniteGradGuard().raise_if_nonfinite(torch.nn.Linear(1, 1).named_parameters())


def test_the_function_always_raises():
    with pytest.raises(RuntimeError, match="earlier step"):
        raise_nonfinite_gradient_norm([])
    with pytest.raises(RuntimeError, match=r"sparse: shape \[2\], holds inf"):
        raise_nonfinite_gradient_norm([("sparse", with_grad(torch.tensor([0, math.inf]).to_sparse()))])


@pytest.mark.parametrize("given", [lambda model: model.named_parameters, lambda model: dict(model.named_parameters())])
def test_a_function_or_a_dict_of_parameters_is_understood(given):
    model = torch.nn.Linear(1, 1)
    model.bias.grad = torch.tensor([torch.nan])
    with pytest.raises(RuntimeError, match=r"bias: shape \[1\], holds NaN"):
        raise_nonfinite_gradient_norm(given(model))
