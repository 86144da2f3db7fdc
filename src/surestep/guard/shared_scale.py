"""One loss scale for a guard and a framework's GradScaler, so that either may run the backward pass."""

import contextlib
import weakref
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from surestep.engine.scales import DynamicScale
from surestep.loss.weighting import rescale_
from surestep.runtime.wrappers import trained_parameters

_LARGEST = 2.0**127  # A GradScaler has no limit but float32's.
# A scaler counts the steps of all its optimizers toward its next growth, so their guards share that count.
_scales: "weakref.WeakKeyDictionary[torch.amp.GradScaler, DynamicScale]" = weakref.WeakKeyDictionary()


class SharedScale:
    """The scaler holds the value between steps, since the framework's checkpoints set it. The guard moves it.

    The value goes back and forth on the device, so the host does not wait for it.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler
        initial = scaler.get_scale()
        factor = scaler.get_growth_factor()
        window = scaler.get_growth_interval()
        fresh = DynamicScale(initial, factor, window, minimum=min(initial, 1), maximum=_LARGEST)
        self.scale = _scales.setdefault(scaler, fresh)
        self._is_taken = False

    def take(self, device: torch.device) -> None:
        """Take the scaler's value, once in a step."""
        if not self._is_taken:
            value = self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))
            self.scale.load_state_dict({**self.scale.state_dict(), "value": value})
            self._is_taken = True

    def hand_back(self, device: torch.device) -> None:
        """Give the scaler our value. That also makes it forget which optimizers it has unscaled."""
        self.take(device)
        self._scaler.update(self.scale.value.to(device, torch.float32))
        self._is_taken = False

    def unscale_(self, optimizer: Optimizer) -> None:
        with contextlib.suppress(RuntimeError):  # It has been done.
            self._scaler.unscale_(optimizer)

    def scale_again_(self, optimizers: Sequence[Optimizer], device: torch.device) -> bool:
        """Undo the `unscale_` with which the frameworks' clipping begins. Return whether there was one."""
        unscaled = [optimizer for optimizer in optimizers if self._has_unscaled(optimizer)]
        self.take(device)
        rescale_([p.grad for p in trained_parameters(unscaled) if p.grad is not None], self.scale.value, device)
        return bool(unscaled)

    def _has_unscaled(self, optimizer: Optimizer) -> bool:
        """A scaler tells only by refusing to do it twice. Without parameters, the attempt changes nothing."""
        groups = optimizer.param_groups
        optimizer.param_groups = []
        try:
            self._scaler.unscale_(optimizer)
        except RuntimeError:
            return True
        except AssertionError:  # It has never scaled anything.
            raise RuntimeError(
                "No loss went through the loss scale, so nothing was updated. Call guard.backward(loss), or the "
                "framework's backward, in place of loss.backward()."
            ) from None
        finally:
            optimizer.param_groups = groups
        return False
