"""What routers and routes go by during a bake, when the rollout or the routers are gone."""

import pytest

from rampgate.cluster.routers.rollout_watch import RolloutWatch, status_after_deletion
from rampgate.cluster.routes.split import needs_routers, serving_split
from rampgate.kube.calls import ROLLOUTS
from rampgate.routing import routing_of
from tests.support.bakes import baked
from tests.support.routes import backend
from tests.support.tenant import LASTING

VERSIONS = {"stable": backend("v1"), "candidate": backend("v2")}


@pytest.mark.parametrize(("failing", "good"), [((), "v2"), ((1,), "v1"), ((1, 1), "v2")])
def test_a_route_and_a_deleted_rollouts_routers_follow_the_bake(failing, good):
    status = baked(*failing, **VERSIONS).status
    assert needs_routers(status.state, None)
    assert str(serving_split(status)) == f"100% to bot-{good}"
    left = routing_of(status_after_deletion(status))
    assert (left.stable.name, left.allocation) == (good, None)


@pytest.mark.parametrize(
    ("failing", "left", "good"),
    [
        ((), {"phase": "Promoted"}, "v2"),
        ((1,), {"phase": "Promoted"}, "v1"),
        ((), {"phase": "RolledBack"}, "v1"),
        ((), {"commands": {"rollback": {}}}, "v1"),
    ],
)
async def test_a_router_whose_status_is_lost_serves_a_good_version(
    tenant, api, failing, left, good
):
    tenant.apply(LASTING, **VERSIONS)
    tenant.patch(ROLLOUTS, "bot", {"status": left}, "status")
    published = []
    last = baked(*failing, **VERSIONS).status
    async with RolloutWatch(api, tenant.key(), published.append, last).following():
        assert routing_of(published[-1]).stable.name == good


@pytest.mark.parametrize(("failing", "code"), [((), 0), ((1,), 1)])
def test_wait_does_not_pass_a_promotion_that_has_lost_its_users(tenant, failing, code):
    tenant.apply(LASTING, **VERSIONS)
    status = baked(*failing, **VERSIONS).status.replace(observed_generation=1)
    tenant.patch(ROLLOUTS, "bot", {"status": status.dump()}, "status")
    done = tenant.cli("wait", "bot", "--timeout", "1s")
    assert (done.returncode, "No verdict" in done.stderr) == (code, bool(code))
