"""Optimizers that evaluate a closure themselves, over one flat view of the parameters."""

from surestep.optim.solvers.lbfgs import LBFGS
from surestep.optim.solvers.least_squares.optimizer import LevenbergMarquardt
from surestep.optim.solvers.least_squares.per_row import PerRow
from surestep.optim.solvers.ssbroyden import SSBroyden

__all__ = ["LBFGS", "LevenbergMarquardt", "PerRow", "SSBroyden"]
