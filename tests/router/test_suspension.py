"""A worker that is suspended blames no backend for the time that it lost."""

import asyncio
import os
import signal
import threading
import time
from contextlib import ExitStack, closing
from itertools import islice

import pytest

from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.router import (
    KEY,
    SHADOW,
    RecordingController,
    canary,
    children,
    status_of,
    units_in,
    version,
)
from tests.support.sockets import Server, connect, post, response

CLIENTS = 15


def suspend_under_traffic(address, status, backend, seconds, impatient):
    """Some clients wait for their answers. As many leave, and as many again come and leave."""
    (worker,) = children("router.worker")
    units = list(islice(units_in(status, CANDIDATE), 3 * CLIENTS))
    stopped = threading.Event()

    def send(unit):
        client = stack.enter_context(closing(connect(address)))
        client.send(post(unit))
        return client

    with ExitStack() as stack:
        backend.always(response({"score": 1}))
        assert send(units[0]).read().status == 200
        copies = 2 if status.state.run.plan.stages[0].shadow else 1
        eventually(lambda: len(backend.requests) == copies)
        backend.respond = lambda peer, request: stopped.wait(30) and response({"score": 1})
        patient = [send(unit) for unit in units[:CLIENTS]]
        leaving = [send(unit) for unit in units[CLIENTS : 2 * CLIENTS] if impatient]
        calls = copies * (1 + len(patient) + len(leaving))
        eventually(lambda: len(backend.requests) == calls, interval=0.002)
        os.kill(worker, signal.SIGSTOP)
        try:
            time.sleep(0.05)
            stopped.set()
            leaving += [send(unit) for unit in units[2 * CLIENTS :] if impatient]
            time.sleep(seconds)
            for client in leaving:
                client.close()
        finally:
            os.kill(worker, signal.SIGCONT)
        assert [client.read().status for client in patient] == [200] * CLIENTS
        assert [send(unit).read().status for unit in units] == [200] * len(units)


@pytest.mark.parametrize("stages", [SHADOW, canary(50)], ids=["shadow", "canary"])
@pytest.mark.parametrize(
    ("timeout", "seconds", "impatient"), [("2s", 3, True), ("700ms", 0.8, False)]
)
async def test_a_suspension_longer_than_the_timeout_is_no_error(
    stages, timeout, seconds, impatient
):
    with closing(RecordingController()) as controller, closing(Server()) as backend:
        versions = [version(name, backend.url, timeout=timeout) for name in ("v1", "v2")]
        status = status_of(*versions, stages, threshold=2500)
        settings = RouterSettings(
            key=KEY, listen=("127.0.0.1", 0), controller=controller.url, workers=1
        )
        supervisor = Supervisor(settings)
        supervisor.publish(status)
        async with supervisor:
            await asyncio.to_thread(
                suspend_under_traffic, supervisor.address, status, backend, seconds, impatient
            )
    for arm in (CONTROL, CANDIDATE):
        assert controller.endings(arm).failed == controller.endings(arm).abandoned == 0
    assert controller.endings(CANDIDATE).succeeded > 4 * CLIENTS
    assert not controller.bad_events()
    assert not controller.all("problems")
    assert not controller.total("lost")
