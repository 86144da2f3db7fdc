import pytest

from surestep.calculus import derivatives, forward


@pytest.fixture(params=["forward", "nested"])
def method(request, monkeypatch):
    """Run the test with each way as the cheaper one. Return a list that gets an item for each forward pass."""
    passes = []
    differentiate = forward.differentiate
    monkeypatch.setattr(derivatives, "is_forward_cheaper", lambda *_: request.param == "forward")
    monkeypatch.setattr(forward, "differentiate", lambda *args: passes.append(1) or differentiate(*args))
    return request.param, passes
