"""Watches and Leases, over a link that fails."""

import asyncio
import contextlib
import time

import pytest

from rampgate.cluster.source import ClusterSource
from rampgate.control.reconcile import Conflict
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS
from rampgate.kube.client import load_credentials
from rampgate.kube.informer import Informer
from rampgate.kube.leader_election import LeaderElection
from rampgate.kube.rollouts import read_status
from rampgate.spec.status import Status
from tests.support.tenant import LASTING

STABLE = {"name": "v1", "url": "http://127.0.0.1:1"}


class Link:
    """Relays to the API server. Connections that are open at `fall_silent` say nothing more."""

    def __init__(self, port):
        self._port, self._era, self._writers = port, 0, []

    def fall_silent(self):
        self._era += 1

    async def relay(self, reader, writer):
        era, upstream = self._era, await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, upstream[1]]

        async def copy(source, sink):
            with contextlib.suppress(OSError):
                while (data := await source.read(65536)) and era == self._era:
                    sink.write(data)

        await asyncio.gather(copy(reader, upstream[1]), copy(upstream[0], writer))

    def close(self):
        for writer in self._writers:
            writer.close()


@pytest.fixture
async def link(cluster):
    link = Link(cluster.port)
    server = await asyncio.start_server(link.relay, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    kubeconfig = cluster.write_kubeconfig({"token": cluster.token}, port=port)
    async with AsyncKubeClient(load_credentials(kubeconfig)) as link.api:
        yield link
    server.close()
    link.close()


async def soon(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def following(informer):
    informer.start()
    try:
        await soon(lambda: informer.listed)
        yield informer
    finally:
        await informer.stop()


async def test_a_rollback_and_a_deletion_are_seen_after_a_watch_falls_silent(tenant, link):
    for name in ("bot", "other"):
        tenant.apply(LASTING, name, stable=STABLE)
    informer = Informer(link.api, ROLLOUTS, lambda *_: None, tenant.namespace, watch_seconds=1)
    async with following(informer):
        link.fall_silent()
        tenant.command(rollback={})
        tenant.send(ROLLOUTS.delete(tenant.key("other")))
        await soon(lambda: list(informer.items) == [tenant.key()])
        assert informer.get(tenant.key())["status"]["commands"] == {"rollback": {}}


async def test_a_watch_whose_version_has_expired_lists_again(tenant, api):
    tenant.apply(LASTING, stable=STABLE)
    informer = Informer(api, ROLLOUTS, lambda *_: None, tenant.namespace, watch_seconds=1)
    async with following(informer):
        informer.items.clear()  # As if it had missed the object, and its place were long past.
        async with asyncio.timeout(60):
            while not informer.items:
                informer._position = 1
                await asyncio.sleep(0.02)


async def test_a_leader_that_is_cut_off_stops_before_another_starts(tenant, api, link):
    lease = tenant.key("lease")
    first, second = LeaderElection(link.api, lease, "a", 3), LeaderElection(api, lease, "b", 3)
    while not first.leading:
        await first.attempt()
    deadline = time.monotonic() + 60
    while not second.leading:
        assert time.monotonic() < deadline
        await second.attempt()
        assert not (first.leading and second.leading)
        await asyncio.sleep(0.05)
    await first.attempt()
    assert not first.leading


async def test_a_write_is_refused_after_a_command_or_the_loss_of_the_lease(tenant, api):
    tenant.apply(LASTING, stable=STABLE)
    lease, changed = tenant.key("lease"), []
    election = LeaderElection(api, lease, "a")
    source = ClusterSource(api, election, None)
    async with source.watching(changed.append, lambda key: None):
        await source.write(await source.read(tenant.key()), Status(phase="Idle"))
        stale = await source.read(tenant.key())
        await asyncio.sleep(0.2)
        assert tenant.key() not in changed  # Its own write is no news.

        tenant.command(rollback={})
        with pytest.raises(Conflict):
            await source.write(stale, Status(phase="Promoted"))
        await soon(lambda: source.status(tenant.key()).pending.rollback)
        assert tenant.key() in changed

        tenant.kubectl("patch", "lease/lease", "--type=merge", '-p={"spec":{"holderIdentity":"b"}}')
        await election.attempt()
        with pytest.raises(Conflict):
            await source.write(await source.read(tenant.key()), Status(phase="Promoted"))
    assert tenant.status()["phase"] == "Idle"


def test_a_fault_in_a_status_hides_no_rollback():
    commands = {"rollback": {"reason": "INC-42"}, "preview": {"digest": 1}}
    status, dropped = read_status({"status": {"run": 3, "metrics": [{}], "commands": commands}})
    assert (status.run, status.pending.rollback.reason) == (3, "INC-42")
    assert dropped == ("commands.preview", "metrics")
