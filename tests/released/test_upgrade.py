"""During an upgrade, the routers of release 0.1.0 run under this controller."""

import contextlib
from pathlib import Path

import pytest

from tests.released.release import assert_released_router_accepts, released_source
from tests.support.processes import eventually
from tests.support.tenant import LASTING, QUICK, RouterProcess


@pytest.fixture
def released_router(tenant, controller, tmp_path, monkeypatch):
    """Starts a run under a policy, and a router of the release for it."""
    source = released_source()

    def start(policy):
        tenant.apply(policy, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
        tenant.until(run=1)
        monkeypatch.setenv("PYTHONPATH", str(source))
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        router = stack.enter_context(RouterProcess(tenant, controller.url, tmp_path))
        assert list(Path(source, "rampgate/router/__pycache__").glob("proxy.*")), "not the release"
        return router

    with contextlib.ExitStack() as stack:
        yield start


def test_a_released_router_splits_ships_and_obeys(tenant, released_router):
    router = released_router(LASTING)
    statuses = [tenant.status()]
    eventually(lambda: set(router.arms()) == {"v1", "v2"})
    arms = router.arms()

    def counted():
        [errors] = tenant.status()["metrics"]
        units = [errors[arm]["units"] for arm in ("control", "candidate")]
        return units == [arms.count("v1"), arms.count("v2")]

    eventually(counted)
    statuses.append(tenant.status())

    tenant.command(rollback={"reason": "test"})
    statuses.append(tenant.until(phase="RolledBack"))
    eventually(lambda: set(router.arms()) == {"v1"})

    # No command carries an automatic rollback, so the router must read the state itself.
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("broken", 500))
    tenant.until(run=2)
    eventually(lambda: router.arms(200) and tenant.status()["phase"] == "RolledBack")
    statuses.append(tenant.status())
    calls = tenant.servers["broken"].received

    def spared():
        before = len(calls)
        return set(router.arms()) == {"v1"} and len(calls) == before

    assert calls
    eventually(spared)
    assert tenant.status()["reason"] == "GuardrailBreached"
    assert all(assert_released_router_accepts(*statuses))


def test_its_evidence_promotes_nothing_and_it_serves_through_a_bake(tenant, released_router):
    router = released_router(QUICK | {"stages": [{"canary": {"percent": 50}}]})
    eventually(lambda: set(router.arms()) == {"v1", "v2"})
    router.arms(1000)  # Several times what the margin needs.
    eventually(lambda: tenant.status()["metrics"][0]["candidate"]["units"] > 400)
    held = tenant.until(phase="Holding", reason="RoutersOutdated", serving="v1")

    tenant.command(promote={"run": 1, "reason": "test"})
    baking = tenant.until(phase="Promoted", serving="v2")
    assert baking["state"]["bake"]
    eventually(lambda: set(router.arms()) == {"v2"})
    assert set(router.arms(200)) == {"v2"}
    assert all(assert_released_router_accepts(held, baking))

    tenant.command(rollback={"reason": "test"})
    eventually(lambda: set(router.arms()) == {"v1"})
