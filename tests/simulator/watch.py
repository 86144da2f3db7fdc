"""What the simulated GPU can tell: when the host waits, who uses which device, and who needs float64."""

import contextlib
import threading
import traceback
from pathlib import Path
from unittest import mock

from surestep.kernels import backends
from tests.simulator import native
from tests.simulator.native import settings

_listeners = []
trespasses = []


def _place():
    """Return the innermost lines of the package, or else of the caller."""
    frames = [
        frame for frame in traceback.extract_stack() if Path(frame.filename).name not in ("watch.py", "runtime.py")
    ]
    own = [frame for frame in frames if "/src/surestep/" in frame.filename] or frames
    return " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own[:-4:-1])


class Wait(str):
    """Its kind: "event", "upload", "download", or an operator's name. A failing test shows its place too."""

    place = ""

    def __repr__(self):
        return f"{self} at {self.place}"


def note_wait(kind):
    for waits in _listeners:
        waits.append(Wait(kind))
        waits[-1].place = _place()


def note_use(index, what):
    if settings.own_device not in (-1, index):
        trespasses.append(f"{what} on cuda:{index}, in {threading.current_thread().name}, at {_place()}")


_on_wait = native.OnWait(lambda kind: note_wait(kind.decode()))
_on_trespass = native.OnTrespass(lambda index, what: note_use(index, what.decode()))


@contextlib.contextmanager
def host_waits():
    """Yield a list that collects each time that the host waits for a device."""
    waits = []
    _listeners.append(waits)
    settings.on_wait = _on_wait
    try:
        yield waits
    finally:
        _listeners.pop()
        settings.on_wait = _on_wait if _listeners else native.OnWait()


@contextlib.contextmanager
def only_device(index):
    """Fail if any thread uses another device. On a real one, that costs a context of several hundred MiB there."""
    settings.on_trespass = _on_trespass
    settings.own_device = index
    try:
        yield
        assert not trespasses, f"Only cuda:{index} is this process's, but there was:\n" + "\n".join(trespasses[:10])
    finally:
        settings.own_device = -1
        trespasses.clear()


@contextlib.contextmanager
def without_float64():
    """Refuse float64 as MPS does, and let the package know, as it does of MPS."""
    settings.refuses_float64 = True
    try:
        with mock.patch.object(backends, "_WITHOUT_FLOAT64", frozenset({"cuda"})):
            yield
    finally:
        settings.refuses_float64 = False
