"""Where pickled scales, reports and errors from the first release look for their classes."""

import sys

from surestep.guard import divergence, explanation, report, scales

sys.modules.update(
    {f"{__name__}.{module.__name__.rpartition('.')[2]}": module for module in (divergence, explanation, report, scales)}
)
