"""A pytest process with the simulated GPU, which runs the tests that `plugin.py` names, one at a time."""

import sys
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

from tests import simulator


class Server:
    def __init__(self, connection):
        self._connection = connection

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:  # A file could not be collected.
            raise session.Interrupted("errors during collection")
        config = session.config
        items = {item.nodeid: item for item in session.items}
        while (name := self._connection.recv()) is not None:
            reports = runtestprotocol(items[name], log=False)
            self._connection.send([config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports])
        return True


if __name__ == "__main__":
    simulator.install()
    sys.exit(pytest.main(sys.argv[2:], plugins=[Server(Connection(int(sys.argv[1])))]))
