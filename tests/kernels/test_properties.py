import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clipping import assert_clips_rightly, exponent_range
from tests.support.tensors import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_any_finite_gradients_clip_rightly(backend, dtype, data):
    bottom, top = exponent_range(dtype)
    number = st.builds(math.ldexp, st.floats(-0.99, 0.99), st.integers(bottom, top))
    lists = data.draw(st.lists(st.lists(number, max_size=5), min_size=1, max_size=3))
    assert_clips_rightly(lists, math.ldexp(1.0, data.draw(st.integers(bottom + 12, top - 1))), dtype)
