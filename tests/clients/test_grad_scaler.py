"""Adan under torch's GradScaler, in a hand-written float16 loop."""

import io

import pytest
import torch
from torch import nn

from surestep import Adan, clip_grad_norm_
from tests.support.steps import batches, mse


class Loop:
    def __init__(self, clip_outside, seed=0):
        torch.manual_seed(seed)
        self.model, self.clip_outside = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)), clip_outside
        self.optimizer = Adan(self.model.parameters(), lr=3e-2, max_grad_norm=0 if clip_outside else 0.5)
        # The scale starts too high and grows quickly, so real overflows come both early and late.
        self.scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3)
        self.parts = (self.model, self.optimizer, self.scaler)

    def run(self, data):
        for x, y in data:
            self.optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = mse(self.model, x, y)
            self.scaler.scale(loss).backward()
            if self.clip_outside:
                self.scaler.unscale_(self.optimizer)
                clip_grad_norm_(self.model.parameters(), 0.5)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.scaler.state_dict()


DATA = [(x, x.sum(1, keepdim=True)) for x, _ in batches(40, rows=16)]


@pytest.mark.parametrize("clip_outside", [False, True])
def test_it_learns_through_overflows_and_resumes_bit_for_bit(backend, clip_outside):
    whole, first, second, file = Loop(clip_outside), Loop(clip_outside), Loop(clip_outside, seed=1), io.BytesIO()
    before, expected = mse(whole.model, *DATA[0]), whole.run(DATA)
    assert mse(whole.model, *DATA[0]) < 0.1 * before
    assert 20 < expected[1][0]["step"] < len(DATA) - 3

    first.run(DATA[:15])
    torch.save([part.state_dict() for part in first.parts], file)
    file.seek(0)
    for part, state in zip(second.parts, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    torch.testing.assert_close(second.run(DATA[15:]), expected, rtol=0, atol=0)


def test_clipping_inside_equals_clipping_outside():
    torch.testing.assert_close(Loop(False).run(DATA[:8]), Loop(True).run(DATA[:8]))
