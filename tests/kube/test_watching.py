"""Watches and Leases, over a link that fails."""

import asyncio
import contextlib
import time

import pytest

from rampgate.cluster.source import ClusterSource
from rampgate.control.source import Conflict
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
async def following(cache):
    task = asyncio.create_task(cache.follow())
    try:
        await soon(lambda: cache.listed)
        yield cache
    finally:
        task.cancel()


async def test_a_rollback_and_a_deletion_are_seen_after_a_watch_falls_silent(site, link):
    for name in ("bot", "other"):
        site.apply(LASTING, name, stable=STABLE)
    cache = Informer(link.api, ROLLOUTS, lambda *_: None, site.namespace, watch_seconds=1)
    async with following(cache):
        link.fall_silent()
        site.command(rollback={})
        site.send(ROLLOUTS.delete(site.key("other")))
        await soon(lambda: list(cache.items) == [site.key()])
        assert cache.get(site.key())["status"]["commands"] == {"rollback": {}}


async def test_a_watch_whose_version_has_expired_lists_again(site, api):
    site.apply(LASTING, stable=STABLE)
    cache = Informer(api, ROLLOUTS, lambda *_: None, site.namespace, watch_seconds=1)
    async with following(cache):
        cache.items.clear()  # As if it had missed the object, and its place were long past.
        async with asyncio.timeout(60):
            while not cache.items:
                cache._position = 1
                await asyncio.sleep(0.02)


async def test_a_leader_that_is_cut_off_stops_before_another_starts(site, api, link):
    lease = site.key("lease")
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


async def test_a_write_is_refused_after_a_command_or_the_loss_of_the_lease(site, api):
    site.apply(LASTING, stable=STABLE)
    lease, changed = site.key("lease"), []
    election = LeaderElection(api, lease, "a")
    source = ClusterSource(api, election, None)
    async with source.watching(changed.append, lambda key: None):
        await source.write(await source.read(site.key()), Status(phase="Idle"))
        stale = await source.read(site.key())
        await asyncio.sleep(0.2)
        assert site.key() not in changed  # Its own write is no news.

        site.command(rollback={})
        with pytest.raises(Conflict):
            await source.write(stale, Status(phase="Promoted"))
        await soon(lambda: source.status(site.key()).pending.rollback)
        assert site.key() in changed

        site.kubectl("patch", "lease/lease", "--type=merge", '-p={"spec":{"holderIdentity":"b"}}')
        await election.attempt()
        with pytest.raises(Conflict):
            await source.write(await source.read(site.key()), Status(phase="Promoted"))
    assert site.status()["phase"] == "Idle"


def test_a_fault_in_a_status_hides_no_rollback():
    commands = {"rollback": {"reason": "INC-42"}, "preview": {"digest": 1}}
    status, dropped = read_status({"status": {"run": 3, "metrics": [{}], "commands": commands}})
    assert (status.run, status.pending.rollback.reason) == (3, "INC-42")
    assert dropped == ("commands.preview", "metrics")
