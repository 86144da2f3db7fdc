"""What a pipeline does when nothing is asked for, on real ranks."""

import torch

from surestep import PipelineStep
from tests.ranks import common
from tests.ranks.common import language_model, row_loss, text
from tests.ranks.pipelines import own_stages


def a_loop_that_never_clipped_keeps_its_weights():
    plain = language_model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=1e-3)
    (stage,) = own_stages(language_model())
    step = PipelineStep(stage, torch.optim.SGD(stage.parameters(), lr=1e-3), row_loss, micro_batches=2)
    for seed in range(3):
        x, y = text(8, seed=seed)
        optimizer.zero_grad()
        row_loss(plain(x), y * 20).backward()
        optimizer.step()
        assert step(x, target=y * 20).grad_norm > 10
    common.assert_same_weights([stage], plain)
