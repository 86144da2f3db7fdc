import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from surestep import Adan, DivergenceError, TrainStep
from tests.support.steps import OPTIMIZERS, batches, build, column, lasting_state, one_weight
from tests.support.tensors import assert_identical

POISONS = {
    "nan": lambda x, y: (x * math.nan, y),
    "overflow in the last part": lambda x, y: (x, torch.cat([y[1:], column(3e38)])),
    "buffers only": lambda x, y: (x * 1e25, y),
    "spike": lambda x, y: (x, y * 1e12),
    "empty": lambda x, y: (x[:0], y[:0]),
}


# The audit of a split batch takes most of the time, and is the same for all optimizers that need no closure.
@pytest.mark.parametrize(
    ("name", "parts"),
    [(name, 2 if name.endswith(("Adan", "Adam fused", "LBFGS", "SSBroyden")) else 1) for name in OPTIMIZERS],
)
@settings(max_examples=3)
@given(poisoned=st.dictionaries(st.integers(0, 3), st.sampled_from(list(POISONS)), min_size=1))
@example(poisoned={0: "nan", 3: "buffers only"})
def test_poisoned_batches_leave_no_trace(device, name, parts, poisoned):
    clean, dirty = (build(name, spike_threshold=1e6, micro_batches=parts) for _ in range(2))
    for index, batch in enumerate(batches(4)):
        if index in poisoned:
            assert dirty(*POISONS[poisoned[index]](*batch)).skipped
        if index < 3:
            assert not dirty(*batch).skipped
            clean(*batch)
    assert_identical(lasting_state(dirty), lasting_state(clean))


@pytest.mark.parametrize("name", ["Adan", "SGD fused", "AdamW fused", "torch.optim.lbfgs.LBFGS"])
def test_a_skipped_first_step_creates_no_state(device, name):
    step = build(name)
    before = lasting_state(step)
    step(*POISONS["nan"](*batches(1)[0]))
    assert_identical(lasting_state(step), before)


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.weight, self.change = nn.Parameter(torch.ones(1)), change
        self.register_buffer("mask", torch.tensor([0, -math.inf]).expand(3, 2))
        self.register_buffer("seen", torch.ones(1))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.change(self, x)
        return self.weight.sum()


CHANGES = {
    "in place": lambda module, x: module.seen.add_(x),
    "through data": lambda module, x: setattr(module.seen, "data", module.seen + x),
    "assigned": lambda module, x: setattr(module, "seen", x),
    "grown": lambda module, x: setattr(module, "seen", torch.cat([module.seen, x])),
    "resized": lambda module, x: module.seen.resize_(len(module.seen) + 1).copy_(x),
    "filled late": lambda module, x: setattr(module, "cache", torch.cat([x, -torch.full((1,), math.inf)])),
    "registered late": lambda module, x: module.register_buffer("new", x.clone()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_every_kind_of_buffer_change_is_judged_and_undone(device, change, poison):
    model = Stateful(CHANGES[change])
    step = TrainStep(model, Adan(model.parameters()))
    for _ in range(2):
        before, batch = lasting_state(step), torch.tensor([poison])
        assert step(batch).overflow
        assert_identical((lasting_state(step), batch), (before, torch.tensor([poison])))
        assert not step(torch.ones(1)).skipped


def test_a_stop_names_the_buffer(device):
    step = build("Adan", max_skips=0)
    before = lasting_state(step)
    with pytest.raises(DivergenceError, match=r"buffer turned non-finite\.\nInvolved: 1\.running_var") as caught:
        step(*POISONS["buffers only"](*batches(1)[0]))
        step(*batches(1)[0])
    assert caught.value.explanation.module == "1"
    assert_identical(lasting_state(step), before)


@pytest.mark.parametrize("name", ["Adan", "Adam", "torch.optim.lbfgs.LBFGS"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_interruption_leaves_no_trace(device, name, error, place):
    clean, step, (first, second) = build(name), build(name), batches(2)
    calls = iter(range(3 if "LBFGS" in name else 1))

    def interrupt(*_):
        if next(calls, None) is None:
            raise error

    step(*first)
    layer = step._training.modules[0][0 if place == "backward" else 4]
    register = layer.weight.register_hook if place == "backward" else layer.register_forward_hook
    with register(interrupt), pytest.raises(error):
        step(*second)
    step(*second)
    clean(*first), clean(*second)
    assert_identical((lasting_state(step), step.steps), (lasting_state(clean), 2))


@pytest.mark.parametrize("grows", [False, True])
def test_a_cache_goes_back_with_the_attribute_that_describes_it(device, grows):
    def extend(module, x):
        if len(x) > module.length:
            module.length, module.seen = len(x), torch.full((len(x) if grows else 1,), float(len(x)))

    model = Stateful(extend)
    model.length = 1
    step = TrainStep(model, Adan(model.parameters()), lambda model, x: model(x) * x.sum())
    assert step(torch.full((3,), math.nan)).skipped
    assert (model.length, model.seen.tolist()) == (1, [1])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_models_and_renormalising_embeddings(device):
    for model, x in (
        (getattr(torch.jit, "script", lambda module: module)(nn.BatchNorm1d(1)), column(1, 2)),
        (nn.Embedding(2, 9, max_norm=1), torch.arange(2)),
    ):
        step = TrainStep(model, Adan(model.parameters()), lambda model, x, factor: model(x).sum() * factor)
        before = lasting_state(step)
        assert step(x, math.nan).skipped
        assert_identical(lasting_state(step), before)
        assert not step(x, 1.0).skipped


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_skip_does_not_write_to_a_read_only_buffer(tmp_path):
    np.save(tmp_path / "table.npy", np.array([1, math.nan]))
    weight, step = one_weight()
    step._training.modules[0].register_buffer("table", torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    assert (step(column(math.nan)).skipped, weight) == (True, 1)


def test_a_float8_buffer_that_turns_non_finite(device, tmp_path):
    def loss_fn(model, x, cached):
        model.cache = cached.to(torch.float8_e5m2)
        return model(x).mean()

    _, step = one_weight(loss_fn)
    step._training.modules[0].register_buffer("cache", None)
    skipped = [bool(step(column(1), column(value)).skipped) for value in (math.nan, -math.inf, math.inf)]
    assert skipped == [True, False, True]
    step.save(tmp_path / "with-a-mask")


@pytest.mark.parametrize(
    "write", [lambda t: t.mul_(2), lambda t: t.add_(torch.ones(2).to_sparse()), torch.Tensor.zero_]
)
def test_a_sparse_buffer_is_restored(device, write):
    def loss_fn(model, x):
        write(model.table)
        return model(x).mean()

    _, step = one_weight(loss_fn)
    step._training.modules[0].register_buffer("table", torch.tensor([0.0, 3.0]).to_sparse())
    assert step(column(math.nan)).skipped
    assert step._training.modules[0].table.to_dense().tolist() == [0, 3]


def test_meta_and_nested_buffers_are_passed_over(device):
    _, step = one_weight()
    step._training.modules[0].register_buffer("meta", torch.ones(2, device="meta"))
    step._training.modules[0].register_buffer(
        "nested", torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    )
    assert [bool(step(column(value)).skipped) for value in (math.nan, 1)] == [True, False]
