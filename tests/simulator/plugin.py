"""Runs the tests that need a GPU in a second process, which has the simulated one, and reports them as its own.

The other tests thereby keep a torch that knows of no GPU.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile

import pytest
import torch

from tests import simulator
from tests.simulator import build
from tests.support.tensors import INTERPRETING

_GROUP = "simulator"


def _has_real_gpu():
    return torch.cuda.is_available() and not simulator.is_installed


def _needs_simulator(item):
    if item.get_closest_marker("real_gpu"):
        return False
    return bool(item.get_closest_marker("simulated") or (item.get_closest_marker("cuda") and not _has_real_gpu()))


def _is_forwarded(item):
    return _needs_simulator(item) and not (simulator.is_installed or INTERPRETING or build.why_unavailable())


class Worker:
    def __init__(self, session):
        files = dict.fromkeys(str(item.path) for item in session.items if _is_forwarded(item))
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.simulator.worker", str(theirs.fileno()), "-p", "no:cacheprovider", *files],
            cwd=session.config.rootpath,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_ADDOPTS": "", "OMP_NUM_THREADS": "1"},
            stdout=self._output,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()

    def has_died(self):
        return self._process.poll() is not None

    def run(self, item):
        try:
            self._connection.send(item.nodeid.removesuffix(f"@{_GROUP}"))  # Older versions of xdist append that.
            found = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self._output.seek(0)
            message = f"The process with the simulated GPU ended with {code}:\n{self._output.read()[-8000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        restore = item.config.hook.pytest_report_from_serializable
        return [restore(config=item.config, data=data | {"nodeid": item.nodeid}) for data in found]

    def close(self):
        with contextlib.suppress(ConnectionError, subprocess.TimeoutExpired):
            self._connection.send(None)
            self._process.wait(10)
        self._process.kill()
        self._output.close()


_WORKER = pytest.StashKey[Worker]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_is_forwarded, items):
        item.add_marker(pytest.mark.xdist_group(_GROUP))  # One worker is enough to start.


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not _has_real_gpu():
        pytest.skip("needs a real NVIDIA GPU")
    if item.get_closest_marker("cuda") and INTERPRETING:
        pytest.skip("needs Triton's interpreter off")
    if _needs_simulator(item) and not simulator.is_installed:
        pytest.skip(build.why_unavailable() or "needs Triton's interpreter off")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not _is_forwarded(item):
        return None
    stash = item.config.stash
    if _WORKER not in stash or stash[_WORKER].has_died():
        stash[_WORKER] = Worker(item.session)
        item.config.add_cleanup(stash[_WORKER].close)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in stash[_WORKER].run(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    item.session._setupstate.teardown_exact(nextitem)  # The test before left its fixtures standing for this one.
    return True


def pytest_terminal_summary(terminalreporter):
    reason = build.why_unavailable()
    skipped = [
        report for report in terminalreporter.stats.get("skipped", ()) if reason and reason in str(report.longrepr)
    ]
    if skipped:
        terminalreporter.write_line(f"{len(skipped)} tests were skipped, because {reason}.", yellow=True)
