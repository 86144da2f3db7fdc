import pytest

from surestep.runtime import readout


@pytest.fixture
def late(monkeypatch):
    """Treat the CPU like an accelerator, whose verdict the host reads one step late."""
    monkeypatch.setattr(readout, "_FREE_READS", frozenset())


@pytest.fixture(params=["at once", "late"])
def timing(request):
    if request.param == "late":
        request.getfixturevalue("late")
    return request.param
