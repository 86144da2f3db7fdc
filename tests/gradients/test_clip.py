import math

import pytest
import torch

from surestep import clip_grad_norm_
from tests.support.modes import LargestAllocation, host_reads
from tests.support.tensors import FLOATS, assert_identical, with_grad

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse")


@pytest.mark.parametrize(
    ("grad", "dtype", "limit", "norm", "clipped"),
    [
        ([3e19, 4e19], torch.float32, 1, 5e19, [0.6, 0.8]),
        ([3e160, 4e160], torch.float64, 1, 5e160, [0.6, 0.8]),
        ([3e-24, 4e-24], torch.float32, 1, 5e-24, [3e-24, 4e-24]),
        ([3e-200, 4e-200], torch.float64, 1e-250, 5e-200, [6e-251, 8e-251]),
        ([30000, 40000], torch.float16, 1e-3, 50000, [6e-4, 8e-4]),
        ([1.2e308, 1.6e308], torch.float64, 1, math.inf, [0.6, 0.8]),
        ([1.2e308, 1.6e308], torch.float64, 1e-300, math.inf, [6e-301, 8e-301]),
        ([1.2e308, 1.6e308], torch.float64, math.inf, math.inf, [1.2e308, 1.6e308]),
        ([3e19j, 4e19], torch.complex64, 1, 5e19, [0.6j, 0.8]),
        ([3, 4], torch.float32, 0, 5, [0, 0]),
        ([0, 0], torch.float32, 0, 0, [0, 0]),
    ],
)
def test_extreme_values(backend, grad, dtype, limit, norm, clipped):
    param = with_grad(grad, dtype)
    found = clip_grad_norm_(param, limit)
    assert (found.dtype, found.shape) == (torch.float64, ())
    tolerance = 2 * torch.finfo(dtype).eps
    assert found.item() == pytest.approx(norm, rel=tolerance, abs=0)
    assert param.grad.tolist() == pytest.approx(clipped, rel=tolerance, abs=0)


@pytest.mark.parametrize(("value", "count", "limit"), [(3e38, 10**6, 1e-4), (0.1, 10**7, 1.0)])
def test_many_values(backend, value, count, limit):
    param = with_grad(torch.full((count,), value))
    assert clip_grad_norm_(param, limit).item() == pytest.approx(value * count**0.5, rel=1e-7)
    assert param.grad.unique().tolist() == pytest.approx([limit / count**0.5], rel=3e-7)


@pytest.mark.parametrize("options", [{}, {"stable": False}, {"norm_type": 1}, {"norm_type": "inf"}])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_norm_leaves_all_untouched(backend, options, poison):
    params = [with_grad([poison]), with_grad([1.0, 2.0])]
    assert str(clip_grad_norm_(params, 1.0, **options).item()) == str(poison)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, error_if_nonfinite=True, **options)
    assert_identical([p.grad for p in params], [torch.tensor([poison]), torch.tensor([1.0, 2.0])])


@pytest.mark.parametrize("stable", [True, False])
@pytest.mark.parametrize("order", [2, 1, 0.5, 3.5, math.inf, "inf", 0, -1, -math.inf])
def test_every_order_matches_torch(order, stable):
    grads = [torch.randn(4, 5).double() * 1e3, torch.randn(3, dtype=torch.complex128) * 1e3]
    ours, theirs = ([with_grad(grad.clone()) for grad in grads] for _ in range(2))
    expected = torch.nn.utils.clip_grad_norm_(theirs, 0.1, order)
    torch.testing.assert_close(clip_grad_norm_([*ours, with_grad([])], 0.1, stable, norm_type=order), expected)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("order", "norm"), [(1, 7e300), (4, 337**0.25 * 1e300), (math.inf, 4e300)])
def test_other_orders_do_not_overflow(order, norm):
    param = with_grad([3e300, -4e300], torch.float64)
    assert clip_grad_norm_(param, 1.0, norm_type=order).item() == pytest.approx(norm)
    assert param.grad.tolist() == pytest.approx([3e300 / norm, -4e300 / norm])


def test_unstable_is_torchs_reduction():
    assert clip_grad_norm_(with_grad([3e19, 4e19]), 1.0, False) == math.inf


@pytest.mark.parametrize("options", [{}, {"stable": False}, {"norm_type": 1}])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1.0), (torch.float16, 40000.0)])
def test_a_sparse_row_looked_up_twice(backend, options, dtype, size):
    embedding = torch.nn.Embedding(3, 1, sparse=True, dtype=dtype)
    (embedding(torch.tensor([1, 1])).float().sum() * size).backward()
    assert clip_grad_norm_(embedding.parameters(), 1.0, **options) == 2 * size
    assert embedding.weight.grad.to_dense().flatten().tolist() == [0, 1, 0]


def test_compressed_sparse_gradients(backend):
    param = torch.nn.Parameter(torch.eye(2).to_sparse_csr())
    param.grad = torch.tensor([[3.0, 0], [0, 4]]).to_sparse_csr()
    assert clip_grad_norm_(param, 2.5) == 5
    assert param.grad.values().tolist() == [1.5, 2]


def test_mixed_dtypes_with_empty_conjugated_and_expanded_gradients(backend):
    params = [with_grad([1.0], dtype) for dtype in FLOATS]
    params += [with_grad([]), with_grad(torch.tensor([2 + 2j]).conj()), with_grad(torch.ones(1).expand(4))]
    assert clip_grad_norm_([*params, torch.nn.Parameter(torch.ones(1))], 2.0) == 4
    assert [p.grad.tolist() for p in params] == [*[[0.5]] * 4, [], [1 - 1j], [0.5] * 4]


def test_a_parameter_listed_twice_counts_once(backend):
    param = with_grad([3.0, 4.0])
    assert clip_grad_norm_([param, param], 2.5) == 5
    assert param.grad.tolist() == [1.5, 2]


@pytest.mark.parametrize("alias", [lambda grad: grad, lambda grad: grad.view(2, 1)])
def test_a_shared_gradient_is_scaled_once(backend, alias):
    grad = torch.ones(2)
    assert clip_grad_norm_([with_grad(grad), with_grad(alias(grad))], 1.0) == 2
    assert grad.tolist() == [0.5, 0.5]


def test_no_gradient_gives_a_cpu_zero():
    with torch.device("meta"):
        for parameters in ([], torch.nn.Linear(1, 1).parameters(), torch.nn.Linear(1, 1).requires_grad_(False).weight):
            assert_identical(clip_grad_norm_(parameters, 1.0), torch.zeros((), dtype=torch.float64, device="cpu"))


def test_silent_mistakes_warn():
    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    for mistake in (iter([]), (p for p in []), [p.grad for p in model.parameters()], model.state_dict().values()):
        with pytest.warns(UserWarning, match="Nothing was clipped") as caught:
            clip_grad_norm_(mistake, 1.0)
        assert caught[0].filename == __file__


def test_bad_arguments():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for mistake in (model, model.parameters, model.named_parameters(), model.state_dict(), [{"params": []}], None):
        with pytest.raises(TypeError, match=r"model\.parameters\(\)"):
            clip_grad_norm_(mistake, 1.0)
    for stable in (2, 2.0, 1, "inf", None):
        with pytest.raises(TypeError, match="norm_type"):
            clip_grad_norm_(model.parameters(), 1.0, stable)
    for limit in (-1, math.nan, torch.tensor(-1.0)):
        with pytest.raises(ValueError, match="max_norm"):
            clip_grad_norm_(model.parameters(), limit)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"stable": False}, {"norm_type": 3}])
def test_nothing_is_read_back(backend, device, options):
    limit = torch.ones((), device=device) if device == "meta" else 1.0
    params = [with_grad(torch.ones(5, dtype=dtype, device=device)) for dtype in FLOATS]
    with host_reads() as reads:
        norm = clip_grad_norm_(params, limit, **options)
    assert (reads, norm.device.type) == ([], device)


@pytest.mark.parametrize("read", [torch.Tensor.item, bool, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu])
def test_the_read_detector_detects(read):
    with host_reads() as reads:
        read(torch.ones(1))
    assert reads


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_gradients_are_not_copied(backend, dtype):
    params = [with_grad(torch.ones(1000, 2000, dtype=dtype)[:, ::step]) for step in (1, 2)]
    with LargestAllocation() as largest:
        clip_grad_norm_(params, 1.0)
    assert largest.elements <= 2**16


def test_gradients_with_a_graph(backend):
    param = with_grad(torch.tensor([3.0, 4.0], requires_grad=True) * 1)
    norm = clip_grad_norm_([param], 2.5)
    assert (norm.item(), norm.requires_grad, param.grad.tolist()) == (5, False, [1.5, 2])


def test_a_compiled_caller():
    param = with_grad([3.0, 4.0])
    norm = torch.compile(lambda: clip_grad_norm_([param], 2.5) * 2, backend="eager")()
    assert (norm.item(), norm.requires_grad, param.grad.tolist()) == (10, False, [1.5, 2])


@pytest.mark.parametrize("step", [1, 2])
def test_partly_overlapping_gradients_are_scaled_once(backend, step):
    memory = torch.ones(12)
    params = [with_grad(view) for view in (memory[:8:step], memory[2:4], memory[6:], torch.ones(1))]
    clip_grad_norm_(params, sum(p.numel() for p in params) ** 0.5 / 2)
    assert torch.cat([p.grad for p in params]).unique().tolist() == pytest.approx([0.5])


def test_sparse_gradients_that_autograd_made_overlap(backend):
    tables, rows = [torch.nn.Embedding(5, 2, sparse=True) for _ in range(3)], torch.arange(4)
    (torch.cat([tables[0](rows[:2]), tables[1](rows[:2])]) + tables[2](rows)).square().sum().backward()
    clip_grad_norm_([table.weight for table in tables], 1.0)
    assert torch.cat([table.weight.grad.to_dense() for table in tables]).norm().item() == pytest.approx(1)


def test_a_parameter_list():
    weights = torch.nn.ParameterList([torch.zeros(2)])
    weights[0].grad = torch.tensor([3.0, 4.0])
    assert clip_grad_norm_(weights, 1.0) == 5
