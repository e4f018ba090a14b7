"""Processes die and come back. The run stays where it was, and a rollback still works."""

import contextlib
import signal

import pytest

from rampgate.kube.leader_election import LEASES
from rampgate.spec.resources import Key
from tests.support.cluster import SYSTEM
from tests.support.network import Network
from tests.support.postgres import Postgres
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, ControllerProcess, NewUsers, RouterProcess

LEASE = Key(SYSTEM, "rampgate")


def begin(tenant, router):
    eventually(lambda: "v2" in router.arms())
    return position(tenant, router)


def position(tenant, router):
    status = tenant.status()
    run = status["state"]["run"]
    return status["run"], [run[f] for f in ("id", "salt", "stage", "enteredAt")], router.arms()


def units(tenant):
    return tenant.status()["metrics"][0]["candidate"]["units"]


def evidence_flows(tenant, router):
    before = eventually(lambda: units(tenant))
    with NewUsers(router):
        eventually(lambda: units(tenant) > before + 20)


@pytest.fixture
def start(tenant):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
    tenant.send(LEASES.delete(LEASE))


@pytest.mark.slow
def test_each_process_restarts_and_a_rollback_needs_only_the_api_server(tenant, start, tmp_path):
    controller = start(
        ControllerProcess(tenant.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    )
    router = start(RouterProcess(tenant, controller.url, tmp_path))
    before = begin(tenant, router)

    controller.process.kill()
    tenant.cluster.stop()
    try:
        assert router.arms() == before[2]
        router.process.kill()
        router.start()
        assert router.arms() == before[2]
    finally:
        tenant.cluster.start()
    controller.start()
    evidence_flows(tenant, router)
    assert position(tenant, router) == before

    controller.process.kill()
    assert tenant.cli("rollback", NAME, "--reason=INC-42").returncode == 0
    eventually(lambda: set(router.arms()) == {"v1"})
    controller.start()
    tenant.until(phase="RolledBack", commands=None, saying="INC-42")


def test_a_router_drops_the_candidate_of_a_deleted_rollout_and_serves_on(tenant, start, tmp_path):
    controller = start(
        ControllerProcess(tenant.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    )
    router = start(RouterProcess(tenant, controller.url, tmp_path))
    begin(tenant, router)
    controller.process.stop()
    assert "holderIdentity" not in tenant.send(LEASES.get(LEASE))["spec"]
    tenant.kubectl("delete", "mr", NAME)
    eventually(lambda: set(router.arms()) == {"v1"})
    tenant.apply(LASTING, stable=tenant.backend("v3"))  # It has no status yet to go by.
    assert set(router.arms(200)) == {"v1"}


def test_a_router_cut_off_from_the_api_server_holds_the_ramp_and_obeys_a_rollback(
    tenant, start, tmp_path
):
    stages = [{"canary": {"percent": 20, "duration": "0s"}}, {"approval": {}}, *LASTING["stages"]]
    wide = [{"name": "errors", "errors": {}, "margin": "40pp"}]
    policy = LASTING | {"stages": stages, "guardrails": wide}
    tenant.apply(policy, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    controller = start(
        ControllerProcess(tenant.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    )
    link = start(Network()).link(lambda: [tenant.cluster.port])
    router = start(RouterProcess(tenant, controller.url, tmp_path, link.port))
    with NewUsers(router):
        tenant.until(reason="AwaitingApproval")

    link.set("refusing")
    tenant.until(saying="cannot reach the API server")
    tenant.command(approve={"run": 1})
    assert tenant.until(reason="AwaitingRouting")["stage"]["percent"] == 20
    link.set("open")
    eventually(lambda: tenant.status()["stage"]["percent"] == 50)
    eventually(lambda: "v2" in router.arms())

    link.set("refusing")
    tenant.command(rollback={})
    eventually(lambda: set(router.arms()) == {"v1"})
    link.set("open")
    tenant.command(retry={"run": 1})
    eventually(lambda: "v2" in router.arms(100))


@pytest.mark.slow
def test_two_controllers_on_postgresql_ride_out_every_failure(tenant, start, tmp_path):
    postgres = start(Postgres())
    database = postgres.database()
    first = start(ControllerProcess(tenant.cluster, database, "--external-routers"))
    second = start(ControllerProcess(tenant.cluster, database, "--external-routers"))

    def leader():
        holder = tenant.send(LEASES.get(LEASE))["spec"]["holderIdentity"]
        return next(each for each in (first, second) if holder.endswith(each.url[7:]))

    router = start(RouterProcess(tenant, second.url, tmp_path))
    before = begin(tenant, router)
    assert leader() is first
    evidence_flows(tenant, router)  # Through the replica that does not lead.

    first.process.kill()
    eventually(lambda: leader() is second)
    evidence_flows(tenant, router)
    first.start()

    tenant.cluster.stop()
    tenant.cluster.start()
    evidence_flows(tenant, router)

    postgres.stop()
    tenant.until(reason="StoreUnavailable")
    assert router.arms() == before[2]
    postgres.start()
    evidence_flows(tenant, router)
    assert position(tenant, router) == before

    # The leader freezes, loses its Lease, and wakes with a run in mind that has since ended.
    frozen = leader()
    frozen.process.popen.send_signal(signal.SIGSTOP)
    postgres.stop()
    tenant.command(rollback={})
    eventually(lambda: set(router.arms()) == {"v1"})
    ended = tenant.until(phase="RolledBack")
    frozen.process.popen.send_signal(signal.SIGCONT)
    postgres.start()
    eventually(lambda: "Rolled back" in tenant.cli("history", NAME, admin=frozen).stdout)
    assert leader() is not frozen
    assert tenant.status()["state"] == ended["state"]
