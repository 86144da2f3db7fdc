"""Quasi-Newton optimizers over one line search and one flat view of the parameters."""

from surestep.optim.solvers.lbfgs import LBFGS
from surestep.optim.solvers.ssbroyden import SSBroyden

__all__ = ["LBFGS", "SSBroyden"]
