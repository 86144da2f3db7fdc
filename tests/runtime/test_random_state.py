"""Capturing and restoring the global random streams."""

import random

import numpy as np
import torch

from surestep.runtime.random_state import RandomState


def test_captured_streams_follow_every_draw():
    """A capture reuses the latest state while the generator's bytes stand still, which a spare normal value leaves."""
    for draw in [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn]:
        for _ in range(4):
            state = RandomState.capture(torch.device("cpu"))
            first = draw()
            state.restore(torch.device("cpu"))
            assert draw() == first
