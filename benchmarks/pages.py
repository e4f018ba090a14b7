"""How long the dashboard's pages take with many rollouts and one very long run.

    python -m benchmarks.pages [--rollouts 200] [--looks 100000]

A real controller decides every rollout's run on a real API server meanwhile, and the pages are
asked for with a token whose rights the API server checks. Each is timed twice: its HTML alone, and
in Chromium from the start of navigation to the load event.
"""

import argparse
import contextlib
import math
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import httpx
from playwright.sync_api import sync_playwright
from sqlalchemy import delete, update

from rampgate.evidence.batch import Batch, RedactedExchange, RedactedResponse
from rampgate.spec.status import Status
from rampgate.store.history import LOOKS_KEPT
from rampgate.store.store import Store
from rampgate.store.tables import LookRow
from tests.support.cluster import ControlPlane
from tests.support.tenant import NAME, ControllerProcess, Tenant

POLICY = {
    "unit": {"header": "x-user-id"},
    "protocol": "openai",
    "primary": {
        "name": "resolved",
        "outcome": {"event": "resolved"},
        "better": "higher",
        "effect": "3pp",
    },
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "1pp"},
        {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"},
        {"name": "cut short", "check": {"truncated": {}}, "margin": "2pp"},
        {"name": "tokens", "tokens": {}, "margin": 50},
    ],
    "stages": [{"shadow": {"duration": "7d"}}, {"canary": {"percent": 50}}],
}
LOAD_EVENT = "performance.getEntriesByType('navigation')[0].loadEventStart"


def lengthen(store, key, status, looks):
    """Give the run its looks, five seconds apart, and a full set of captured pairs. The store thins
    looks as they come, so only those that it would have kept are written, under their numbers."""
    run, chance, now = status.state.run, random.Random(0), time.time()
    stride = 1 << (looks // LOOKS_KEPT).bit_length()
    with store.database.write(key) as tx:
        tx.connection.execute(delete(LookRow))
    for number in range(0, looks, stride):
        reach = 0.5 / math.sqrt(number + 1)
        found = chance.gauss(0, reach / 3)
        figures = {"difference": found, "interval": (found - reach, found + reach)}
        metrics = [metric.replace(**figures) for metric in status.metrics]
        store.looks.add(key, run.id, now - 5 * (looks - number), 0, metrics)
    with store.database.write(key) as tx:
        for factor in (-stride, -1):  # By way of negative numbers, which collide with none.
            tx.connection.execute(update(LookRow).values(number=LookRow.number * factor))
    replies = [
        RedactedResponse(arm, f"v{arm + 1}", 200, 900, "Some words. " * 150) for arm in (0, 1)
    ]
    body = '{"messages": [{"role": "user", "content": "Where is my order?"}]}'
    samples = [
        RedactedExchange(f"r{n}", "stage-0", n, now, "/", body, replies, capture=True)
        for n in range(500)
    ]
    store.evidence.ingest(key, run, Batch("boot", 1, now, "", run.id, samples=samples), now)


def milliseconds(client, url):
    start = time.perf_counter()
    client.get(url).raise_for_status()
    return 1000 * (time.perf_counter() - start)


def measure(base, key, token, tries):
    page_of = f"/rollouts/{key}"
    tabs = ("", "/history", "/plan", "/answers", "/review", "/preflight")
    paths = ["/", *(page_of + tab for tab in tabs), f"/v1{page_of}/report"]
    headers = {"authorization": f"Bearer {token}"}
    print("page, in ms      first  median   worst  Chromium median   worst")
    with httpx.Client(headers=headers, timeout=60) as client, sync_playwright() as playwright:
        first = {path: milliseconds(client, base + path) for path in paths}
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(extra_http_headers=headers)
        page.goto(base)
        for path in paths:
            alone = [milliseconds(client, base + path) for _ in range(tries)]
            whole = [page.goto(base + path) and page.evaluate(LOAD_EVENT) for _ in range(tries)]
            name = "overview" if path == page_of else path.rpartition("/")[2] or "list"
            print(
                f"{name:14}{first[path]:8.0f}{statistics.median(alone):8.0f}{max(alone):8.0f}"
                f"{statistics.median(whole):17.0f}{max(whole):8.0f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rollouts", type=int, default=200)
    parser.add_argument("--looks", type=int, default=100_000)
    parser.add_argument("--tries", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as cluster:
        cluster.install()
        database = f"sqlite:///{folder}/rampgate.db"
        tenant = Tenant(cluster, contextlib.ExitStack())
        backends = {
            role: {"name": name, "url": f"http://127.0.0.1:1/{name}"}
            for role, name in (("stable", "v1"), ("candidate", "v2"))
        }
        tenant.apply(POLICY, **backends)
        with ControllerProcess(cluster, database, "--external-routers"):
            status = Status.model_validate(tenant.until(saying="'verdict'"))
        with contextlib.closing(Store(database)) as store:
            lengthen(store, tenant.key(), status, options.looks)
        names = [f"{NAME}-{number}" for number in range(1, options.rollouts)]
        for name in names:
            tenant.apply(POLICY, name, **backends)
        account = cluster.account(tenant.namespace, "rampgate-reviewer", "rampgate-on-call")
        with ControllerProcess(cluster, database, "--external-routers") as controller:
            for name in names:
                tenant.until(name, saying="'verdict'", timeout=300)
            time.sleep(10)  # Two hundred runs that begin at once are no usual load.
            token = cluster.token_of(tenant.namespace, account, "rampgate")
            measure(controller.url, tenant.key(), token, options.tries)


if __name__ == "__main__":
    main()
