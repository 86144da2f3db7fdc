"""Pins what surestep assumes of torch's private APIs. The others are pinned by the tests of their callers."""

import torch
from torch.utils.checkpoint import checkpoint

from surestep._torch import autograd
from surestep._torch import tensors as private


def test_layout_check():
    first, second = torch.zeros(2, 2), torch.zeros(2, 2)
    matches = private.layout_check([first, second])
    assert matches(torch.ones(2, 2), second)
    others = [first.double(), first.t(), first[:1], first.to("meta"), torch._neg_view(first), torch.nn.Parameter(first)]
    for other in [*others, first.to_sparse(), first.to_sparse_csr(), second]:
        assert not matches(other, second)


def test_shared_version_counters():
    owner, data = torch.zeros((), dtype=torch.int64), torch.ones(3)
    tensor = private.share_version_counter(data, owner)
    (before,) = private.versions([tensor])
    owner.add_(1)
    assert private.versions([tensor]) == [before + 1]
    assert (tensor.data_ptr(), tensor.tolist()) == (data.data_ptr(), [1, 1, 1])


def test_history():
    leaf = torch.ones(2, requires_grad=True)
    tensors = [leaf.detach(), leaf, leaf[:1][None], leaf * 2, (leaf * 2)[:1]]
    assert list(map(autograd.has_history, tensors)) == [False, False, False, True, True]


def test_scalar_tail():
    total = (torch.ones(2, requires_grad=True) * torch.ones((), requires_grad=True)).sum()
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged, requires_grad=True).sum()
    earlier, first = total.exp(), autograd.next_node_number()
    assert autograd.scalar_tail(total, 0) == autograd.scalar_tail(nested, 0) == []
    loss = checkpoint(torch.sin, total / 2, use_reentrant=True) + earlier
    names = [node.name() for node in autograd.scalar_tail(loss, first)]
    assert names == ["AddBackward0", "CheckpointFunctionBackward", "DivBackward0"]


def test_stored_values_are_a_view():
    sparse = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    private.stored_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [0, 6, 0]
