"""Quasi-Newton optimizers over one line search and one flat view of the parameters."""

from surestep.optim.quasi_newton.lbfgs import LBFGS
from surestep.optim.quasi_newton.ssbroyden import SSBroyden

__all__ = ["LBFGS", "SSBroyden"]
