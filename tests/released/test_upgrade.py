"""During an upgrade, the routers of release 0.1.0 run under this controller."""

from pathlib import Path

from tests.kube.conftest import (
    controller,  # noqa: F401
    site,  # noqa: F401
)
from tests.released.release import assert_released_router_accepts, released_source
from tests.support.cluster import cluster  # noqa: F401
from tests.support.processes import eventually
from tests.support.tenant import LASTING, RouterProcess


def test_a_released_router_splits_ships_and_obeys(site, controller, tmp_path, monkeypatch):  # noqa: F811
    source = released_source()
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    statuses = [site.until(run=1)]
    monkeypatch.setenv("PYTHONPATH", str(source))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with RouterProcess(site, controller.url, tmp_path) as router:
        assert list(Path(source, "rampgate/router/__pycache__").glob("proxy.*")), "not the release"
        eventually(lambda: set(router.arms()) == {"v1", "v2"})
        arms = router.arms()

        def counted():
            [errors] = site.status()["metrics"]
            units = [errors[arm]["units"] for arm in ("control", "candidate")]
            return units == [arms.count("v1"), arms.count("v2")]

        eventually(counted)
        statuses.append(site.status())

        site.command(rollback={"reason": "test"})
        statuses.append(site.until(phase="RolledBack"))
        eventually(lambda: set(router.arms()) == {"v1"})

        # No command carries an automatic rollback, so the router must read the state itself.
        site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("broken", 500))
        site.until(run=2)
        eventually(lambda: router.arms(200) and site.status()["phase"] == "RolledBack")
        statuses.append(site.status())
        calls = site.servers["broken"].received

        def spared():
            before = len(calls)
            return set(router.arms()) == {"v1"} and len(calls) == before

        assert calls
        eventually(spared)
    assert all(assert_released_router_accepts(*statuses))
