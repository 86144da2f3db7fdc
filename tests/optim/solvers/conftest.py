import functools

import pytest

from surestep import LBFGS, SSBroyden

_SOLVERS = {"lbfgs": LBFGS, "lbfgs_no_search": functools.partial(LBFGS, line_search_fn=None), "ssbroyden": SSBroyden}


@pytest.fixture(params=_SOLVERS)
def solver(request):
    return _SOLVERS[request.param]
