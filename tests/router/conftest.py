import logging

import pytest

from rampgate.router import limits
from tests.support.router import RunningRouter


@pytest.fixture
def unrouted(tmp_path, caplog):
    """A router with no routing. An exception that its event loop swallows fails the test."""
    router = RunningRouter(tmp_path)
    yield router
    router.close()
    logged = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [r.getMessage() for r in logged if r.levelno >= logging.ERROR and r.exc_info]


@pytest.fixture
def router(unrouted):
    """A router at a 50% canary."""
    unrouted.route()
    return unrouted


@pytest.fixture
def limit(monkeypatch):
    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(limits, name, value)

    return change
