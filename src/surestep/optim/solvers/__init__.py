"""Optimizers that evaluate a closure themselves, over one flat view of the parameters."""

from surestep.optim.solvers.bfgs.lbfgs import LBFGS
from surestep.optim.solvers.bfgs.ssbroyden import SSBroyden
from surestep.optim.solvers.least_squares.optimizer import LevenbergMarquardt
from surestep.optim.solvers.least_squares.per_row import PerRow

__all__ = ["LBFGS", "LevenbergMarquardt", "PerRow", "SSBroyden"]
