import collections
import dataclasses
import functools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from surestep import LBFGS, DynamicScale, TrainStep
from tests.support.cuda import here
from tests.support.steps import column, one_weight
from tests.support.tensors import FLOATS


def gradient_of(model, loss_fn, run, **options):
    step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, max_grad_norm=None, **options)
    return run(step).loss.item(), [param.grad for param in model.parameters()]


def full_batch(model, loss):
    grads = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss.item(), list(grads)


def masked_sum(model, x, mask):
    return (model(x).square() * mask).sum(), mask.sum()


def test_uneven_rows():
    weight, step = one_weight(micro_batches=2)
    assert (step(column(0, 0, 3)).loss, weight.item()) == (1, pytest.approx(0.9))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9).filter(any), st.integers(1, 11), st.booleans())
def test_any_split_equals_the_full_batch(device, counts, parts, by_count):
    model = nn.Linear(2, 3).double()
    x, mask = torch.randn(len(counts), 2).double(), torch.arange(3) < torch.tensor(counts)[:, None]
    loss_fn = masked_sum if by_count else lambda model, x, mask: model(x).square().mean()
    expected = full_batch(model, torch.div(*masked_sum(model, x, mask)) if by_count else loss_fn(model, x, mask))
    found = gradient_of(model, loss_fn, lambda step: step(x, mask), micro_batches=parts, loss_scale=3)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("by_count", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [1e-4, 1.0, 3e4])
def test_many_parts_lose_nothing_in_any_dtype(dtype, value, by_count):
    loss_fn = (lambda model, x: (model(x).sum(), len(x))) if by_count else (lambda model, x: model(x).mean())
    weight, step = one_weight(loss_fn, dtype=dtype, micro_batches=600)
    x = torch.full((601, 1), value, dtype=dtype)
    report = step(x)
    tolerance = 1e-12 if dtype == torch.float64 else 2e-5
    assert (weight.grad.item(), report.loss.item()) == pytest.approx((x[0].item(),) * 2, rel=tolerance)


def test_a_part_without_tokens_adds_nothing(device):
    model, x, labels = nn.Linear(2, 3), torch.randn(4, 2, 2), torch.tensor([[0, -100], [1, 2], [-100, -100], [-100, 1]])

    def mean(model, x, labels):
        return nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten())

    def loss_fn(model, x, labels):
        return mean(model, x, labels) * (labels >= 0).sum(), (labels >= 0).sum()

    found = gradient_of(model, loss_fn, lambda step: step(x, labels), micro_batches=4)
    torch.testing.assert_close(found, full_batch(model, mean(model, x, labels)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("mean", [torch.div, lambda total, count: count.reciprocal() * total])
@pytest.mark.parametrize("empty", range(3))
def test_an_empty_part_may_divide_by_its_count(device, mean, empty):
    model, x, mask = nn.Linear(2, 3), torch.randn(3, 2), torch.ones(3, 3).index_fill(0, torch.tensor(empty), 0)
    model.gain = nn.Parameter(torch.tensor(2.0))

    def loss_fn(model, x, mask, shared):
        return model.gain * shared * mean(*masked_sum(model, x, mask)) * mask.sum(), mask.sum()

    found = gradient_of(model, loss_fn, lambda step: step(x, mask, model.gain.log()), micro_batches=3)
    expected = full_batch(model, torch.div(*loss_fn(model, x, mask, model.gain.log())))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


def test_inputs_that_were_computed_outside_the_step():
    model, raw = nn.ModuleList([nn.Linear(2, 3), nn.Linear(3, 1)]).double(), torch.randn(5, 2).double()
    mask, outputs = torch.rand(5, 1).double(), []

    def loss_fn(model, x, mask):
        assert all(output() is None for output in outputs)
        outputs.append(weakref.ref(hidden := x.exp()))
        return masked_sum(model[1], hidden, mask)

    found = gradient_of(model, loss_fn, lambda step: step(model[0](raw).tanh(), mask), micro_batches=3, loss_scale=8)
    torch.testing.assert_close(found, full_batch(model, torch.div(*loss_fn(model, model[0](raw).tanh(), mask))))


def test_a_closure_optimizer_takes_computed_inputs():
    weight, step = one_weight(lambda model, x: (model(x) - 3 * x).square().mean(), make=LBFGS)
    step(2 * torch.rand(4, 1, requires_grad=True) - 1)
    assert weight.item() == pytest.approx(3)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_batch_that_counts_nothing_is_no_overflow(device, parts, rows):
    scale = DynamicScale(4, window=1)
    weight, step = one_weight(masked_sum, micro_batches=parts, loss_scale=scale)
    report = step(torch.ones(rows, 1), torch.zeros(rows, 1))
    assert (report.skipped, report.overflow, report.loss, scale.value, weight) == (True, False, 0, 4, 1)


def test_a_nan_count_is_an_overflow(device):
    weight, step = one_weight(lambda model, x: (model(x).sum(), torch.tensor(torch.nan)), micro_batches=2)
    assert (step(column(1, 2)).overflow, weight) == (True, 1)


def test_long_sequences_do_not_overflow_float16(device):
    model = nn.Linear(1, 1)
    x, mask = torch.ones(2, 50_000, 1), torch.ones(2, 50_000, 1)
    mask[0, 1:] = 0
    found = gradient_of(
        model,
        lambda m, x, k: ((m(x).float() * k).sum(), k.sum()),
        lambda step: step(x, mask),
        precision="fp16",
        loss_scale=1024,
        micro_batches=2,
    )
    assert [grad.item() for grad in found[1]] == pytest.approx([1, 1], rel=2e-3)


Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


def test_nested_arguments_keep_their_types():
    x, seen = column(1, 2, 3), []
    batch = collections.UserDict(pair=Pair(x, "a"), more=[Record(x), (x, None)], scalar=torch.tensor(2), row=x[:1])
    _, step = one_weight(lambda model, batch, self: seen.append((batch, self)) or model(self).mean(), micro_batches=2)
    assert step(batch, self=x).loss == 2
    for (part, keyword), expected in zip(seen[-2:], ([1, 2], [3]), strict=True):
        assert (type(part), part["pair"].name, part["scalar"], part["row"]) == (collections.UserDict, "a", 2, 1)
        for tensor in (part["pair"].x, part["more"][0].x, part["more"][1][0], keyword):
            assert tensor.flatten().tolist() == expected
    assert batch["pair"].x is x


@pytest.mark.parametrize(
    ("loss_fn", "pack"),
    [
        (lambda model, x: model(x).mean(), lambda x: x),
        (lambda model, x, y: model(x).mean(), lambda x: [x, None]),
        (lambda model, x: model(x).mean(), lambda x: {"x": x}),
        (lambda model, batch: model(batch["x"]).mean(), lambda x: {"x": x}),
        (lambda model, batch: model(batch[0]).mean(), lambda x: (x, x)),
    ],
)
def test_accumulate_weights_by_rows(loss_fn, pack):
    weight, step = one_weight(loss_fn)
    assert step.accumulate(pack(x) for x in (column(0, 0), column(), column(3))).loss == 1
    assert weight.item() == pytest.approx(0.9)


def test_one_graph_is_alive_at_a_time():
    outputs = []

    def loss_fn(model, x):
        assert all(output() is None for output in outputs)
        outputs.append(weakref.ref(hidden := model(x).exp()))
        return hidden.square().mean()

    _, step = one_weight(loss_fn, micro_batches=3)
    step(column(1, 2, 3))
    outputs.clear()
    step(column(1, 2, 3))
    assert len(outputs) == 3


@pytest.mark.parametrize("marked_before", [False, True])
def test_losses_that_differentiate_the_model(marked_before):
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double(), torch.randn(7, 2).double()

    def forces(model, x):
        x.requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    found = gradient_of(
        model, forces, lambda step: step(x.requires_grad_(marked_before)), micro_batches=3, loss_scale=64
    )
    torch.testing.assert_close(found, full_batch(model, forces(model, x)))


def test_compiled_models():
    model, x, mask = nn.Linear(2, 3), torch.randn(4, 2), torch.rand(4, 3)
    compiled = torch.compile(model, backend="aot_eager")
    found = gradient_of(compiled, masked_sum, lambda step: step(x, mask), micro_batches=2)
    torch.testing.assert_close(found, full_batch(model, torch.div(*masked_sum(model, x, mask))), rtol=1e-6, atol=1e-6)


def test_without_a_loss_function_the_output_is_the_loss():
    assert one_weight(None, micro_batches=2)[1](column(1, 3)).loss == 2


@pytest.mark.parametrize(
    ("error", "message", "loss_fn", "run"),
    [
        (ValueError, "no tensor with rows", None, lambda step: step("text")),
        (ValueError, "no micro-batch", None, lambda step: step.accumulate([])),
        (TypeError, "list of micro-batches", None, lambda step: step.accumulate(column(1))),
        (ValueError, "one real number", None, lambda step: step(column(1, 2, 3))),
        (TypeError, "scalar tensor", lambda m, x: 1.0, lambda step: step(column(1))),
        (TypeError, "count must be one", lambda m, x: (m(x).sum(), x), lambda step: step(column(1, 2, 3))),
        (ValueError, "zero or more", lambda m, x: (m(x).sum(), -1), lambda step: step(column(1))),
        (RuntimeError, "any trainable", lambda m, x: x.sum(), lambda step: step(column(1))),
    ],
)
def test_mistakes_are_named(error, message, loss_fn, run):
    weight, step = one_weight(loss_fn, micro_batches=2)
    with pytest.raises(error, match=message):
        run(step)
    assert (weight, step.steps) == (1, 0)


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 5.0, 0.5])])
def test_a_bare_cross_entropy_with_ignored_targets_equals_the_full_batch(device, weight):
    model, x, labels = nn.Linear(2, 3), torch.randn(4, 2, 2), torch.tensor([[-100, -100], [1, 2], [0, -100], [-100, 1]])

    def loss_fn(model, x, labels):
        return nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten(), here(weight))

    found = gradient_of(model, loss_fn, lambda step: step(x, labels), micro_batches=4)
    torch.testing.assert_close(found, full_batch(model, loss_fn(model, x, labels)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: (x.numpy(),), torch.as_tensor),
        (lambda x: (x.tolist(),), torch.as_tensor),
        (lambda x: (torch.ones(1, 1), x), torch.mul),
        (
            lambda x: (nn.utils.rnn.pack_sequence([*x[1:], x[0].repeat(9)][::-1]),),
            lambda p: p.data[: p.batch_sizes[0], None],
        ),
    ],
)
def test_rows_are_found_in_other_inputs(pack, unpack):
    _, step = one_weight(lambda model, *inputs: model(unpack(*inputs)).mean())
    assert step.accumulate([pack(column(0, 0)), pack(column(3))]).loss == 1


def test_numpy_arrays_are_split_too():
    _, step = one_weight(lambda model, x, y: (model(x) * torch.as_tensor(y)).mean(), micro_batches=3)
    assert step(column(1, 2, 3), column(0, 0, 1).numpy()).loss == 1


def test_sparse_and_dense_gradients_of_one_16_bit_weight():
    table = nn.Embedding(2, 1, sparse=True, dtype=torch.bfloat16)
    parts = [(torch.tensor([0]), True), (torch.tensor([1]), False)]
    _, (grad,) = gradient_of(
        table,
        lambda m, rows, sparse: (m(rows) if sparse else m.weight[rows]).mean(),
        lambda step: step.accumulate(parts),
    )
    assert grad.flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("scalar", [float, torch.tensor])
@pytest.mark.parametrize("extras", [("", "long"), ({}, {"a": 1, "b": 2})])
def test_arguments_without_rows_count_as_one(scalar, extras):
    _, step = one_weight(lambda model, value, extra: model.weight.sum() * value)
    assert step.accumulate(zip(map(scalar, (1.0, 3.0)), extras, strict=True)).loss == 2
    assert not step(scalar(1.0), extras[0]).skipped


def padded_labels(length=4):
    labels = torch.randint(3, (4, length))
    labels[0, 1:] = labels[3] = -100
    return torch.randn(4, length, 2), labels


def cross_entropy(model, x, y, **options):
    return nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 5.0])])
def test_label_smoothing_is_counted(weight):
    model, batch = nn.Linear(2, 3), padded_labels()
    loss_fn = functools.partial(cross_entropy, label_smoothing=0.1, weight=weight)
    torch.testing.assert_close(
        gradient_of(model, loss_fn, lambda step: step(*batch), micro_batches=4),
        full_batch(model, loss_fn(model, *batch)),
        rtol=1e-5,
        atol=1e-6,
    )


def test_padding_that_cannot_be_counted_is_warned_of():
    model, (x, y) = nn.Linear(2, 3), padded_labels()
    loss_fn = functools.partial(checkpoint, cross_entropy, use_reentrant=False)
    with pytest.warns(UserWarning, match="labels of -100"):
        loss, _ = gradient_of(model, loss_fn, lambda step: step.accumulate(zip(x.split(2), y.split(2), strict=True)))
    assert loss == pytest.approx(sum(cross_entropy(model, x[i : i + 2], y[i : i + 2]).item() for i in (0, 2)) / 2)


def test_another_mean_over_parts_of_other_lengths_goes_by_rows_and_is_told():
    model, parts = nn.Linear(2, 3), [torch.randn(4, n, 2) for n in (2, 9)]
    with pytest.warns(UserWarning, match="elements in a row varies"):
        loss, _ = gradient_of(model, lambda m, x: m(x).mean(), lambda step: step.accumulate(parts))
    assert loss == pytest.approx(sum(model(part).mean().item() for part in parts) / 2)


@pytest.mark.filterwarnings("error")
def test_only_the_targets_length_matters():
    model, (x, y) = nn.Linear(2, 3), padded_labels()
    parts = [(x[:1], y[:1], torch.ones(1, 5)), (x[1:], y[1:], torch.ones(3, 2))]
    loss, _ = gradient_of(model, lambda m, x, y, _: cross_entropy(m, x, y), lambda step: step.accumulate(parts))
    assert loss == pytest.approx(cross_entropy(model, x, y).item())


@pytest.mark.parametrize("parts", [1, 4, 8])
def test_a_scale_that_suits_the_batch_suits_its_parts(parts):
    def loss_fn(model, x):
        return model(x).float().mean()

    _, step = one_weight(loss_fn, dtype=torch.float16, loss_scale=2.0**17, micro_batches=parts)
    report = step(torch.full((8, 1), 0.25, dtype=torch.float16))
    assert (report.skipped, report.grad_norm) == (False, 0.25)
