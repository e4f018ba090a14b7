"""What 500 live rollouts cost one controller on a real API server.

    python -m benchmarks.fleet [ROLLOUTS]

Each has a workload, routers' objects and a run in a canary stage, looked at every 5 s. No pods run
here, so this script speaks for two routers of each, which ship two new users a second apiece.
"""

import asyncio
import contextlib
import itertools
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import httpx
import uvloop
from msgspec import msgpack

from rampgate.evidence.batch import SHIP_INTERVAL, Batch, CohortBatch, Increment, Receipt
from rampgate.kube.calls import DEPLOYMENTS, ROLLOUTS, SERVICES
from rampgate.routing import CANARY
from tests.support.cluster import ControlPlane
from tests.support.processes import eventually
from tests.support.tenant import LASTING, ControllerProcess, Tenant

SECONDS = 30


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def api_requests(tenant):
    lines = tenant.kubectl("get", "--raw=/metrics").splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith("apiserver_request_total")
    )


def declare(tenant, name):
    labels = {"app": name}
    pod = {"containers": [{"name": "model", "image": "model:1"}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    tenant.create(
        DEPLOYMENTS, name, spec={"selector": {"matchLabels": labels}, "template": template}
    )
    stable, candidate = ({"name": v, "service": {"name": f"{name}-{v}"}} for v in ("v1", "v2"))
    candidate["workload"] = {"name": name}
    tenant.apply(LASTING | {"interval": "5s"}, name, stable=stable, candidate=candidate)


def main(count, folder, stack):
    tenant = Tenant(stack.enter_context(ControlPlane(folder)), contextlib.ExitStack())
    tenant.cluster.install()
    for number in range(count):
        declare(tenant, f"bot-{number}")
    controller = stack.enter_context(ControllerProcess(tenant.cluster, f"sqlite:///{folder}/db"))

    def every(kind):
        return tenant.send(kind.list(tenant.namespace))["items"]

    eventually(lambda: len(every(SERVICES)) == count, 900, 2)
    for found in every(DEPLOYMENTS):  # No pod runs here.
        status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), 2)
        status["observedGeneration"] = found["metadata"]["generation"]
        tenant.patch(DEPLOYMENTS, found["metadata"]["name"], {"status": status}, "status")
    eventually(
        lambda: all(r["status"]["state"]["run"]["enteredAt"] for r in every(ROLLOUTS)), 900, 5
    )
    print(f"Setting up {count} rollouts took {cpu_seconds(controller.process.pid):.0f} s of CPU.")

    uvloop.run(under_traffic(tenant, controller, every(ROLLOUTS)))


async def ship(session, url, run, number):
    """One router's batches, as often as the controller allows."""
    chance, sent = random.Random(number), time.time()
    await asyncio.sleep(chance.uniform(0, 6))
    for sequence in itertools.count(1):
        now = time.time()
        users = [
            Increment(chance.getrandbits(63), index % 2, now, [1, 0])
            for index in range(2 * max(round(now - sent), 1))
        ]
        sent = now
        cohorts = [CohortBatch(CANARY, users)]
        batch = Batch(f"boot-{number}", sequence, now, "", run, matched=len(users), cohorts=cohorts)
        async with session.post(url, data=msgpack.encode(batch), raise_for_status=True) as answer:
            pause = msgpack.decode(await answer.read(), type=Receipt).pause
        await asyncio.sleep(max(pause, SHIP_INTERVAL))


async def under_traffic(tenant, controller, rollouts):
    token = tenant.cluster.token_of(
        tenant.namespace, tenant.cluster.account(tenant.namespace, "rampgate-router")
    )
    api = f"{controller.url}/v1/rollouts/{tenant.namespace}"
    async with (
        aiohttp.ClientSession(headers={"authorization": f"Bearer {token}"}) as session,
        asyncio.TaskGroup() as group,
    ):
        routers = [
            group.create_task(
                ship(
                    session,
                    f"{api}/{rollout['metadata']['name']}/evidence",
                    rollout["status"]["state"]["run"]["id"],
                    number,
                )
            )
            for number, rollout in enumerate(rollouts * 2)
        ]
        await asyncio.sleep(25)
        await asyncio.to_thread(measure, tenant, controller)
        for router in routers:
            router.cancel()


def counters(controller):
    text = httpx.get(f"{controller.url}/metrics", timeout=60).text
    names = ("looks", "late_looks", "batches")
    return [
        float(re.search(f"^rampgate_{name}_total (.*)", text, re.MULTILINE)[1]) for name in names
    ]


def measure(tenant, controller):
    pid, before = controller.process.pid, counters(controller)
    requests, cpu, began = api_requests(tenant), cpu_seconds(pid), time.monotonic()
    time.sleep(SECONDS)
    cores = (cpu_seconds(pid) - cpu) / (seconds := time.monotonic() - began)
    rate = (api_requests(tenant) - requests) / seconds
    print(f"Then: {cores:.2f} cores, {megabytes(pid):.0f} MB, {rate:.1f} API requests a second.")
    looks, late, batches = (b - a for a, b in zip(before, counters(controller), strict=True))
    print(
        f"In {seconds:.0f} s: {batches:.0f} batches and {looks:.0f} looks, {late:.0f} of them late."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as resources:
        main(int(sys.argv[1]) if sys.argv[1:] else 500, Path(temporary), resources)
        with contextlib.redirect_stdout(None):  # The processes' logs.
            resources.close()
