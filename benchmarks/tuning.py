"""The search for a learning rate."""

from collections.abc import Callable


def best_rate(loss_at: Callable[[float], float], lr: float) -> float:
    """Halve and double until the rate has a worse one on each side. `loss_at` should remember its results."""
    best = min((lr, lr / 2, lr * 2), key=loss_at)
    return lr if best == lr else best_rate(loss_at, best)
