"""Parts die and come back. The run stays where it was, and a rollback still works."""

import contextlib
import signal

import pytest

from rampgate.kube.leader_election import LEASES
from rampgate.spec.resources import Key
from tests.support.cluster import SYSTEM
from tests.support.postgres import Postgres
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, ControllerProcess, NewUsers, RouterProcess

LEASE = Key(SYSTEM, "rampgate")


def begin(site, router):
    eventually(lambda: "v2" in router.arms())
    return position(site, router)


def position(site, router):
    status = site.status()
    run = status["state"]["run"]
    return status["run"], [run[f] for f in ("id", "salt", "stage", "enteredAt")], router.arms()


def units(site):
    return site.status()["metrics"][0]["candidate"]["units"]


def evidence_flows(site, router):
    before = eventually(lambda: units(site))
    with NewUsers(router):
        eventually(lambda: units(site) > before + 20)


@pytest.fixture
def parts(site):
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
    site.send(LEASES.delete(LEASE))


def test_each_part_restarts_and_a_rollback_needs_only_the_api_server(site, parts, tmp_path):
    controller = parts(
        ControllerProcess(site.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    )
    router = parts(RouterProcess(site, controller.url, tmp_path))
    before = begin(site, router)

    controller.process.kill()
    site.cluster.stop()
    try:
        assert router.arms() == before[2]
        router.process.kill()
        router.start()
        assert router.arms() == before[2]
    finally:
        site.cluster.start()
    controller.start()
    evidence_flows(site, router)
    assert position(site, router) == before

    controller.process.kill()
    assert site.cli("rollback", NAME, "--reason=INC-42").returncode == 0
    eventually(lambda: set(router.arms()) == {"v1"})
    controller.start()
    site.until(phase="RolledBack", commands=None, saying="INC-42")


def test_a_router_drops_the_candidate_of_a_deleted_rollout_and_serves_on(site, parts, tmp_path):
    controller = parts(
        ControllerProcess(site.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    )
    router = parts(RouterProcess(site, controller.url, tmp_path))
    begin(site, router)
    controller.process.stop()
    assert "holderIdentity" not in site.send(LEASES.get(LEASE))["spec"]
    site.kubectl("delete", "mr", NAME)
    eventually(lambda: set(router.arms()) == {"v1"})
    site.apply(LASTING, stable=site.backend("v3"))  # It has no status yet to go by.
    assert set(router.arms(200)) == {"v1"}


@pytest.mark.slow
def test_two_controllers_on_postgresql_ride_out_every_failure(site, parts, tmp_path):
    postgres = parts(Postgres())
    database = postgres.database()
    first = parts(ControllerProcess(site.cluster, database, "--external-routers"))
    second = parts(ControllerProcess(site.cluster, database, "--external-routers"))

    def leader():
        holder = site.send(LEASES.get(LEASE))["spec"]["holderIdentity"]
        return next(each for each in (first, second) if holder.endswith(each.url[7:]))

    router = parts(RouterProcess(site, second.url, tmp_path))
    before = begin(site, router)
    assert leader() is first
    evidence_flows(site, router)  # Through the replica that does not lead.

    first.process.kill()
    eventually(lambda: leader() is second)
    evidence_flows(site, router)
    first.start()

    site.cluster.stop()
    site.cluster.start()
    evidence_flows(site, router)

    postgres.stop()
    site.until(reason="StoreUnavailable")
    assert router.arms() == before[2]
    postgres.start()
    evidence_flows(site, router)
    assert position(site, router) == before

    # The leader freezes, loses its Lease, and wakes with a run in mind that has since ended.
    frozen = leader()
    frozen.process.popen.send_signal(signal.SIGSTOP)
    postgres.stop()
    site.command(rollback={})
    eventually(lambda: set(router.arms()) == {"v1"})
    ended = site.until(phase="RolledBack")
    frozen.process.popen.send_signal(signal.SIGCONT)
    postgres.start()
    eventually(lambda: "Rolled back" in site.cli("history", NAME, admin=frozen).stdout)
    assert leader() is not frozen
    assert site.status()["state"] == ended["state"]
