"""Worker processes behind one port."""

import asyncio
import os
import signal
import socket
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rampgate.errors import UserError
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.spec.state import CANDIDATE
from rampgate.spec.status import Commands, Rollback, Status
from tests.support.processes import Process, eventually, free_port
from tests.support.router import KEY, RecordingController, children, status_of, units_in, version
from tests.support.sockets import Server, response

ANY = ("127.0.0.1", 0)


@pytest.fixture
def servers():
    controller, backend = RecordingController(), Server()
    backend.always(response({"score": 1}))
    status = status_of(version("v1", backend.url), version("v2", backend.url))
    yield controller, status, {"x-user-id": next(units_in(status, CANDIDATE))}
    controller.close()
    backend.close()


def supervisor_of(controller, **options):
    fields = {"key": KEY, "listen": ANY, "metrics": ANY, "controller": controller.url}
    return Supervisor(RouterSettings(**fields | options))


async def call(address, path="/", method="POST", **options):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        return await client.request(method, "http://{}:{}{}".format(*address, path), **options)


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def test_a_supervisor_serves_counts_and_outlives_its_workers(servers, tmp_path):
    controller, status, unit = servers
    (token := tmp_path / "token").write_text("first\n")

    async def counted():
        page = (await call(supervisor.metrics_address, "/metrics", "GET")).text
        return sum(
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == "rampgate_router_requests_total"
            and (sample.labels["arm"], sample.labels["result"]) == ("candidate", "2xx")
        )

    async def ready():
        return (await call(supervisor.metrics_address, "/readyz", "GET")).status_code == 200

    async def all_counted():
        return await counted() == 20 and controller.values(CANDIDATE) == (20, 0)

    async with supervisor_of(controller, workers=2, token_file=token) as supervisor:
        assert (await call(supervisor.address)).status_code == 503
        assert (await call(supervisor.metrics_address, "/healthz", "GET")).status_code == 200
        assert not await ready()
        supervisor.publish(status)
        supervisor.publish(Status())
        await until(ready)
        await asyncio.gather(*(call(supervisor.address, headers=unit) for _ in range(20)))
        await until(all_counted)

        token.write_text("second\n")
        assert len(children("router.worker")) == 2
        for pid in children("router.worker"):
            os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.1)
        assert (await call(supervisor.address, headers=unit)).headers["x-rampgate-backend"] == "v2"
        assert await counted() >= 20
    assert controller.values(CANDIDATE) == (21, 0)
    assert controller.batches[-1].closing
    tokens = [request.headers["authorization"] for request in controller.requests]
    assert (tokens[0], tokens[-1]) == ("Bearer first", "Bearer second")
    assert not children("router.worker")


async def test_a_restart_goes_on_from_the_cached_routing_with_its_rollback(servers, tmp_path):
    controller, status, unit = servers
    cache = tmp_path / "new" / "routing.json"

    async def rolled_back():
        return (await call(supervisor.address, headers=unit)).headers["x-rampgate-backend"] == "v1"

    supervisor = supervisor_of(controller, cache=cache)
    supervisor.publish(status)
    async with supervisor:
        assert not await rolled_back()
    assert cache.stat().st_mode & 0o777 == 0o600
    async with supervisor_of(controller, cache=cache) as supervisor:
        assert not await rolled_back()
        supervisor.publish(status.replace(commands=Commands(rollback=Rollback())))
        await until(rolled_back)
    async with supervisor_of(controller, cache=cache) as supervisor:
        assert supervisor.ready
        assert await rolled_back()


async def test_a_lingering_router_is_unready_but_serves_and_closes_connections(servers, tmp_path):
    controller, status, _ = servers
    (cache := tmp_path / "routing.json").write_text("{ damaged")
    supervisor = await supervisor_of(controller, linger=2, cache=cache).__aenter__()
    supervisor.publish(status)
    leaving = asyncio.create_task(supervisor.__aexit__())
    assert (await call(supervisor.metrics_address, "/readyz", "GET")).status_code == 503

    async def sent_away():
        got = await call(supervisor.address)
        return (got.status_code, got.headers.get("connection")) == (200, "close")

    await until(sent_away)
    await leaving


async def test_a_port_in_use_is_the_users_to_fix(servers):
    controller = servers[0]
    with pytest.raises(UserError, match=f"127.0.0.1:{controller.port}: address already in use"):
        await supervisor_of(controller, listen=("127.0.0.1", controller.port)).__aenter__()


SUPERVISOR = """
import asyncio, sys
from rampgate.router.supervisor import Supervisor
from rampgate.router.settings import RouterSettings
from rampgate.spec.resources import Key

async def main(port, url):
    listen = ("127.0.0.1", int(port))
    async with Supervisor(RouterSettings(key=Key("a", "b"), listen=listen, controller=url)):
        print("serving", flush=True)
        await asyncio.sleep(300)

asyncio.run(main(*sys.argv[1:]))
"""


def test_workers_free_the_port_and_close_their_evidence_when_the_supervisor_is_killed(servers):
    controller, port = servers[0], free_port()
    with Process(sys.executable, "-c", SUPERVISOR, port, controller.url) as supervisor:
        eventually(lambda: "serving" in supervisor.output)
        supervisor.kill()
        eventually(lambda: socket.create_server(("127.0.0.1", port)), timeout=10).close()
        eventually(lambda: controller.batches[-1].closing)
