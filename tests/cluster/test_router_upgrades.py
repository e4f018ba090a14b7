"""A new release reaches routers a few rollouts at a time, and stops if they do not turn ready."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

from rampgate.cluster.routers.manager import RouterManager
from rampgate.cluster.routers.manifests import RouterPodSettings, routers_key
from rampgate.cluster.routers.upgrades import BATCH, UPGRADING_LABEL
from rampgate.cluster.services import ServiceIndex
from rampgate.kube.calls import DEPLOYMENTS, dig
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.status import Status
from tests.released.release import released_source
from tests.support.router_pods import pods_come_up, router_container

SPEC = {"policy": "any", "stable": {"name": "v1", "service": {"name": "v1"}}}

# This runs in the release, so its names are the release's.
AS_RELEASED = """
import json, sys
from rampgate.control.cluster.objects import Key, Router, RouterSetup, deployment
keys = [Key(sys.argv[1], name) for name in sys.argv[2:]]
print(json.dumps([deployment(key, Router(), RouterSetup("old", "url"), {}, 2) for key in keys]))
"""


class Fleet:
    def __init__(self, tenant, api, size):
        self.tenant, self.api = tenant, api
        spec = RolloutSpec.model_validate(SPEC)
        self.specs = {tenant.key(f"bot-{number}"): spec for number in range(size)}

    @contextlib.asynccontextmanager
    async def controller(self, image):
        index = ServiceIndex(self.api, lambda key: None)
        settings = RouterPodSettings(image, "url")
        self.manager = RouterManager(self.api, index, settings, lambda key: None)
        informers = index.informer, self.manager.deployments
        for informer in informers:
            informer.namespace = self.tenant.namespace
            informer.start()
            await informer.tried.wait()
        try:
            await self.settle()
            yield
        finally:
            await asyncio.gather(self.manager.close(), *(each.stop() for each in informers))

    async def settle(self):
        """Looks at every rollout until nothing is left to write, and the watch has caught up."""
        async with asyncio.timeout(60):
            while True:
                stored = [self.deployment(key) for key in self.specs]
                seen = [self.manager.deployments.get(routers_key(key)) for key in self.specs]
                for key, spec in self.specs.items():
                    self.manager.sync(key, spec, Status(), lambda service: True)
                tasks = [sync.task for sync in self.manager._syncs.values() if sync.task]
                if not tasks and list(map(version_of, stored)) == list(map(version_of, seen)):
                    return
                await asyncio.gather(*tasks, asyncio.sleep(0.02))

    def deployment(self, key):
        return self.tenant.get(DEPLOYMENTS, routers_key(key).name)

    def running(self, image):
        images = {k: router_container(self.tenant, routers_key(k).name) for k in self.specs}
        return [key for key, container in images.items() if container["image"] == image]

    async def turn_ready(self, keys):
        for key in keys:
            pods_come_up(self.tenant, routers_key(key).name)
        await self.settle()


def version_of(item):
    return dig(item, "metadata", "resourceVersion")


async def test_each_batch_waits_for_all_of_the_last_across_a_restart(tenant, api):
    fleet = Fleet(tenant, api, 2 * BATCH + 1)
    async with fleet.controller("old"):
        await fleet.turn_ready(fleet.specs)
    async with fleet.controller("new"):
        stuck, *others = first = fleet.running("new")
        assert len(first) == BATCH
        await fleet.turn_ready(others)
        assert fleet.running("new") == first
    async with fleet.controller("new"):
        waiting = fleet.running("old")
        await fleet.turn_ready(key for key in fleet.running("new") if key != stuck)
        assert fleet.running("new") == first
        [warning] = fleet.manager.warnings(waiting[0], fleet.specs[waiting[0]])
        assert "run an earlier release" in warning

        await fleet.turn_ready([stuck])
        assert len(fleet.running("old")) == 1
        await fleet.turn_ready(fleet.running("new"))
        await fleet.turn_ready(fleet.specs)
        assert not fleet.running("old")
        labels = [fleet.deployment(key)["metadata"]["labels"] for key in fleet.specs]
        assert not any(UPGRADING_LABEL in each for each in labels)


async def test_routers_of_the_first_release_wait_their_turn_untouched(tenant, api):
    fleet = Fleet(tenant, api, BATCH + 1)
    names = [key.name for key in fleet.specs]
    made = subprocess.check_output(
        [sys.executable, "-P", "-c", AS_RELEASED, tenant.namespace, *names],
        env=os.environ | {"PYTHONPATH": str(released_source())},
    )
    for body in json.loads(made):
        tenant.send(DEPLOYMENTS.apply(body))
        pods_come_up(tenant, body["metadata"]["name"])
    async with fleet.controller("new"):
        [waiting] = fleet.running("old")
        assert fleet.deployment(waiting)["metadata"]["generation"] == 1
        assert fleet.manager.unready(waiting, fleet.specs[waiting], Status()) is None
        await fleet.turn_ready(fleet.running("new"))
        assert not fleet.running("old")


async def test_routers_that_wait_still_follow_their_rollout_and_broken_ones_hold_nobody(
    tenant, api
):
    fleet = Fleet(tenant, api, BATCH + 4)
    broken, *healthy = fleet.specs
    async with fleet.controller("old"):
        await fleet.turn_ready(healthy)
    async with fleet.controller("new"):
        scaled, edited, idle = fleet.running("old")
        router = fleet.specs[scaled].router
        fleet.specs[scaled] = fleet.specs[scaled].replace(router=router.replace(replicas=5))
        placed = router.replace(pod_template={"spec": {"nodeSelector": {"pool": "edge"}}})
        fleet.specs[edited] = fleet.specs[edited].replace(router=placed)
        await fleet.settle()
        assert fleet.running("old") == [scaled, idle]
        assert fleet.deployment(scaled)["spec"]["replicas"] == 5

        await fleet.turn_ready(key for key in fleet.running("new") if key not in (broken, edited))
        assert not fleet.running("old")
