"""Where whole pickled solvers from the first release look for their classes."""

import sys

from surestep.optim.solvers import lbfgs, ssbroyden

sys.modules.update({f"{__name__}.lbfgs": lbfgs, f"{__name__}.ssbroyden": ssbroyden})
