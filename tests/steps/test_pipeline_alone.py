"""What a pipeline does before it has ranks. The rest is in tests/ranks."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surestep import Adan, PipelineStep, split_sequential
from surestep._torch.pipelining import can_split_backward
from surestep.integrations.mindformers import MFPipelineWithLossScaleCell


@given(st.lists(st.integers(0, 20), min_size=1, max_size=7), st.data())
def test_no_other_cut_is_better_balanced(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))
    model = nn.Sequential(*(nn.PReLU(size) if size else nn.Tanh() for size in sizes))
    stages = split_sequential(model, count)
    assert [layer for stage in stages for layer in stage] == list(model)
    assert [name for stage in stages for name in stage.state_dict()] == list(model.state_dict())
    best = min(
        sum(sum(sizes[a:b]) ** 2 for a, b in itertools.pairwise([0, *cuts, len(sizes)]))
        for cuts in itertools.combinations(range(1, len(sizes)), count - 1)
    )
    assert (len(stages), sum(sum(p.numel() for p in stage.parameters()) ** 2 for stage in stages)) == (count, best)


def test_a_layer_may_repeat():
    tanh = nn.Tanh()
    assert [len(stage) for stage in split_sequential(nn.Sequential(nn.PReLU(), tanh, nn.PReLU(), tanh), 2)] == [2, 2]


def test_backward_is_split_unless_a_weight_is_used_twice_or_an_input_never():
    layer, x = nn.Linear(1, 1), torch.ones(1, 1, requires_grad=True)
    hidden = x.tanh()
    assert can_split_backward([layer(hidden) + hidden, hidden], [x])
    assert not can_split_backward([layer(layer(x))], [x])
    assert not can_split_backward([layer(x)], [x, torch.ones(1, requires_grad=True)])
    with torch.autocast("cpu"):  # Both uses share one cast.
        assert not can_split_backward([layer(x), layer(hidden)], [x])


def test_errors():
    model = nn.Linear(1, 1)
    optimizer = Adan(model.parameters())
    with pytest.raises(TypeError, match="Sequential"):
        split_sequential(model, 1)
    with pytest.raises(ValueError, match="fewer stages"):
        split_sequential(nn.Sequential(model), 2)
    with pytest.raises(ValueError, match="torchrun --nproc"):
        PipelineStep(model, optimizer, None)
    with pytest.warns(UserWarning, match="parallel_config"), pytest.raises(ValueError, match="torchrun"):
        MFPipelineWithLossScaleCell(model, optimizer, parallel_config=None)
    with pytest.raises(TypeError, match="loss scale"):
        MFPipelineWithLossScaleCell(model, optimizer, scale_sense="dynamic")
    with pytest.raises(ValueError, match="shape"):
        MFPipelineWithLossScaleCell(model, optimizer, scale_sense=torch.ones(2))
