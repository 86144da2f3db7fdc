"""Pins what surestep assumes of torch's private APIs. The others are pinned by the tests of their callers."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.pipelining import PipelineStage
from torch.utils.checkpoint import checkpoint

from benchmarks.many_ranks import fake_ranks
from surestep import AdamW, PipelineStep, TrainStep, full_precision
from surestep._torch import autograd, modules, nodes
from surestep._torch import tensors as private
from surestep._torch.features import Feature, UnsupportedTorch
from tests.support.launch import environment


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


def take_a_step(model):
    step = TrainStep(model, AdamW(model.parameters()), lambda model, x: model(x).mean())
    return step(torch.ones(2, 2))


def shard():
    with fake_ranks(2):
        take_a_step(fully_shard(nn.Linear(2, 2)))


def replicate():
    with fake_ranks(2):
        take_a_step(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))


def run_a_pipeline():
    with fake_ranks(1):
        model = nn.Linear(2, 2)
        PipelineStep(model, AdamW(model.parameters()), nn.functional.mse_loss)(
            torch.ones(2, 2), target=torch.ones(2, 2)
        )


def hide(monkeypatch, owner, name):
    owner = next(base for base in getattr(owner, "__mro__", [owner]) if name in vars(base))
    monkeypatch.delattr(owner, name)


@pytest.mark.parametrize(
    ("owner", "name", "use", "feature"),
    [
        (nn.parallel.DistributedDataParallel, "_sync_buffers", replicate, "DistributedDataParallel"),
        (PipelineStage, "forward_maybe_with_nosync", run_a_pipeline, "PipelineStep"),
        (torch._C, "_get_fp32_precision_getter", lambda: full_precision().__enter__(), "full_precision"),
    ],
)
def test_a_lost_name_stops_its_own_feature_and_says_so(monkeypatch, owner, name, use, feature):
    hide(monkeypatch, owner, name)
    with pytest.raises(UnsupportedTorch, match=rf"support {feature}.* on torch .*{name}.*Upgrade surestep"):
        use()
    assert not take_a_step(nn.Linear(2, 2)).skipped


def test_a_rename_in_fsdp_is_told(monkeypatch):
    with fake_ranks(2):
        model = fully_shard(nn.Linear(2, 2))
        hide(monkeypatch, FSDPModule, "_get_fsdp_state")
        with pytest.raises(UnsupportedTorch, match=r"support FSDP2 .*_get_fsdp_state"):
            take_a_step(model)


def test_a_lost_name_that_would_raise_nothing_is_told(monkeypatch):
    monkeypatch.delitem(FSDPParam.__annotations__, "_unsharded_param")
    with pytest.raises(UnsupportedTorch, match=r"support FSDP2 .*FSDPParam has no _unsharded_param"):
        shard()


def test_a_renamed_attribute_of_a_node_is_told(monkeypatch):
    monkeypatch.setattr(torch._C._functions, "DivBackward0", object)
    nodes.require_saved_attributes.cache_clear()
    with pytest.raises(UnsupportedTorch, match=r"reading the autograd graph .*no _saved_other"):
        nodes.require_saved_attributes()


def test_a_users_hook_with_the_wrong_arguments_is_not_blamed_on_torch():
    (model := nn.Linear(1, 1)).register_load_state_dict_post_hook(lambda: None)
    with pytest.raises(TypeError, match="takes 0 positional arguments"):
        modules.load_state(model, model.state_dict())


def test_a_changed_signature_is_told(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_get_sequence_nr", lambda thread: 0)
    with pytest.raises(UnsupportedTorch, match="missing 1 required positional argument"):
        autograd.next_node_number()


def test_a_lost_import_is_told():
    with pytest.raises(UnsupportedTorch, match=r"support compiling .*_gone"), Feature("compiling").importing():
        from torch import _gone  # noqa: F401


def test_the_users_own_errors_are_not_blamed_on_torch():
    with pytest.raises(AttributeError, match="typo"):
        Feature("anything")(lambda: nn.Linear(1, 1).typo)()
    with pytest.raises(AttributeError, match="is_inference"):
        private.versions([None])


WITHOUT_NAMES = """
import sys, torch, torch._dynamo
from torch.utils import _python_dispatch, _pytree

for owner, names in {
    torch: "_foreach_max _foreach_norm _foreach_add_ _foreach_mul_",
    torch._C: "_get_cudnn_allow_tf32 _get_fp32_precision_getter _current_autograd_node",
    torch.autograd: "_get_sequence_nr",
    torch.autograd.graph: "_engine_run_backward",
    _python_dispatch: "TorchDispatchMode",
    _pytree: "tree_map_only",
}.items():
    for name in names.split():
        delattr(owner, name)
for module in "distributed.fsdp", "distributed.pipelining", "_dynamo.comptime", "_dynamo.pgo", "_inductor.compile_fx":
    sys.modules[f"torch.{module}"] = None

import surestep

weight = torch.nn.Parameter(torch.ones(1))
weight.grad = torch.ones(1)
surestep.AdamW([weight], lr=0.25, weight_decay=0).step()
print(round(weight.item(), 4))
"""


def test_adamw_needs_no_other_features_names():
    run = subprocess.run([sys.executable, "-c", WITHOUT_NAMES], env=environment(), capture_output=True, text=True)
    assert run.stdout.strip() == "0.75", run.stderr
