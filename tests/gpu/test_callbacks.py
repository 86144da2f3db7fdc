"""Both callbacks on the simulated GPU, where the frameworks make their own float16 scalers."""

import pytest
import torch

from tests.support import callbacks
from tests.support.callbacks import GOOD, with_bad
from tests.support.cuda import host_waits, quick_kernels

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


@pytest.fixture(params=["Trainer", "Lightning"])
def run(request, tmp_path, monkeypatch):
    def under_trainer(data, name, fp16, guarded=True):
        from surestep.integrations.transformers import GuardCallback

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # Otherwise it takes DataParallel.
        trainer, outcome = callbacks.hugging_face(
            tmp_path, data, name, [GuardCallback()] * guarded, fp16=fp16, device="cuda"
        )
        trainer.train()
        assert outcome()["model"]["net.0.weight"].is_cuda
        return outcome()

    def under_lightning(data, name, fp16, guarded=True):
        from surestep.integrations.lightning import GuardCallback

        precision = "16-mixed" if fp16 else "32-true"
        trainer, outcome = callbacks.lightning(data, name, [GuardCallback()] * guarded, precision, device="cuda")
        assert trainer.strategy.root_device.type == "cuda"
        return outcome

    with quick_kernels():
        yield under_trainer if request.param == "Trainer" else under_lightning


@pytest.mark.parametrize(("name", "fp16"), [("AdamW", True), ("AdamW fused", False), ("our AdamW", True)])
def test_a_bad_batch_leaves_no_trace(run, name, fp16):
    clean = run(GOOD, name, fp16)
    found = run(with_bad(8), name, fp16)
    assert clean["schedule"] >= 4  # The first loss scales are too large.
    for each in (found, clean):
        each["optimizer"].pop("param_groups")
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


def test_a_callback_adds_at_most_six_waits_a_step(run):
    counts = []
    for guarded in (True, False):
        for data in (GOOD, GOOD[:4]):
            with host_waits() as waits:
                run(data, "our AdamW", False, guarded)
            counts.append(len(waits))
    assert 1 <= ((counts[0] - counts[1]) - (counts[2] - counts[3])) / 4 <= 6
