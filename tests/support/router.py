"""A real worker on a thread of its own, between two backends and a controller's endpoint."""

import asyncio
import os
import socket
import threading
import time
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import msgspec
import pytest
import uvloop

from rampgate.evidence.batch import Batch, Endings, Receipt
from rampgate.router.settings import RouterSettings
from rampgate.router.worker import Worker
from rampgate.routing import bucket, routing_of, unit_key
from rampgate.spec.backend import Backend
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import Limit, Run, State, Version
from rampgate.spec.status import Status
from tests.support.processes import eventually
from tests.support.sockets import Server, connect, post, response

KEY = Key("default", "model")
ERRORS = {"name": "errors", "errors": {}, "margin": "1pp"}
LATENCY = {"name": "latency", "latency": {}, "margin": "15%"}
SHADOW = [{"shadow": {"percent": 100}}, {"canary": {"percent": 50}}]


def canary(*percents):
    return [{"canary": {"percent": percent}} for percent in percents]


def version(name, url, trusted=True, **options):
    backend = Backend.model_validate({"name": name, "url": url} | options)
    return Version(backend=backend, identity=backend.identity(), trusted=trusted)


def status_of(stable, candidate, stages=None, threshold=60_000, state=None, run=None, **policy):
    """A run at its first stage, with every limit frozen, unless `run` says otherwise."""
    defaults = {"unit": {"header": "x-user-id"}, "guardrails": [ERRORS, LATENCY]}
    plan = PolicySpec.model_validate(defaults | policy | {"stages": stages or canary(50)})
    limits = {m.name: Limit(amount=0.01, threshold=m.latency and threshold) for m in plan.metrics}
    stage = plan.stages[(run or {}).get("stage", 0)]
    fields = {
        "id": "run-1", "salt": "salt", "plan": plan, "control": stable, "candidate": candidate,
        "started_at": 1, "entered_at": 1, "limits": limits,
        "share": stage.percent / 100 if stage.canary else 0,
    }  # fmt: skip
    known = {"key": "key", "declared": stable.identity, "serving": stable}
    known |= {"protocol": plan.protocol, "match": plan.match, "run": Run(**fields | (run or {}))}
    return Status(phase="Progressing", state=State(**known | (state or {})))


def key_of(unit):
    return unit_key("key", str(unit).encode())


def units_in(status, arm):
    allocation = routing_of(status).allocation
    return (
        f"u{n}" for n in count() if allocation.arm(bucket(allocation.salt, key_of(f"u{n}"))) == arm
    )


class RecordingController(Server):
    """Stores batches as the real one does: each once."""

    def __init__(self):
        super().__init__(self.store)
        self.stored, self.calls, self.pause = {}, [], 0

    def store(self, peer, request):
        batch = msgspec.msgpack.decode(request.body, type=Batch)
        self.stored[batch.boot, batch.sequence] = batch
        return response(msgspec.msgpack.encode(Receipt(self.calls, self.pause)))

    @property
    def batches(self):
        return list(self.stored.copy().values())

    def total(self, name):
        return sum(getattr(batch, name) for batch in self.batches)

    def all(self, name):
        return [item for batch in self.batches for item in getattr(batch, name)]

    def cohorts(self, cohort=None):
        """Of one cohort, or of all but the baseline."""
        batches = self.all("cohorts")
        return [b for b in batches if (b.cohort == cohort if cohort else b.cohort != "baseline")]

    def values(self, arm, metric=0, cohort=None):
        """How many values an arm has had, and their total."""
        batches = self.cohorts(cohort)
        rows = [i.values for batch in batches for i in batch.increments if i.arm == arm]
        rows += [batch.unenrolled for batch in batches if arm == -1 and batch.unenrolled]
        return sum(row[2 * metric] for row in rows), sum(row[2 * metric + 1] for row in rows)

    def enrolled(self, cohort=None):
        return {(i.unit, i.arm) for batch in self.cohorts(cohort) for i in batch.increments}

    def bad_events(self):
        return [event for batch in self.all("cohorts") for event in batch.bad_events]

    def endings(self, arm):
        total = Endings()
        for batch in self.cohorts():
            total.add(batch.endings.get(arm, Endings()))
        return total

    def requests_by_arm(self):
        return sum((Counter(batch.requests) for batch in self.cohorts()), Counter())


class RunningRouter:
    def __init__(self, secrets):
        self.stable = Server(lambda peer, request: response({"model": "stable"}))
        self.candidate = Server(lambda peer, request: response({"model": "candidate"}))
        self.controller = RecordingController()
        self.closing = [self.stable, self.candidate, self.controller]
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        settings = RouterSettings(
            key=KEY, listen=self.address, controller=self.controller.url, secrets=secrets
        )
        self.worker = None
        self._thread = threading.Thread(target=uvloop.run, args=(self._run(settings, listener),))
        self._thread.start()
        eventually(lambda: self.worker, interval=0.002)

    async def _run(self, settings, listener):
        self._loop = asyncio.get_running_loop()
        self.worker = Worker(settings)
        await self.worker.serve(listener)

    def call(self, function, *arguments):
        async def on_its_loop():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(on_its_loop(), self._loop).result()

    def route(self, stages=None, stable=None, candidate=None, **options):
        self.publish(
            status_of(
                version("v1", **{"url": self.stable.url} | (stable or {})),
                version("v2", **{"url": self.candidate.url} | (candidate or {})),
                stages,
                **options,
            )
        )

    def publish(self, status):
        self.status = status
        self.call(self.worker.publish, status)

    def unit(self, arm):
        return next(units_in(self.status, arm))

    def server(self, *arguments, **options):
        self.closing.append(Server(*arguments, **options))
        return self.closing[-1]

    def connect(self):
        self.closing.append(connect(self.address))
        return self.closing[-1]

    def post(self, *arguments, **options):
        with closing(connect(self.address)) as client:
            return client.ask(post(*arguments, **options))

    def stop(self, drain=0):
        self._loop.call_soon_threadsafe(self.worker.stop, drain)

    def evidence(self):
        """Stop the router, and return the controller, which then has all that it will get."""
        if self._thread.is_alive():
            self.stop()
            self._thread.join(60)
        return self.controller

    def close(self):
        for thing in self.closing:
            if thing is not self.controller:
                thing.close()
        self.evidence().close()


def settled(measure, quiet=0.5):
    """A growing number's value once it has stopped growing."""
    last = None
    while last != (last := measure()):
        time.sleep(quiet)
    return last


def children(module):
    """The ids of this process's children that run a module."""
    if not Path("/proc/thread-self/children").exists():
        pytest.skip("needs Linux's list of a process's children")
    tasks = Path(f"/proc/{os.getpid()}/task").glob("*/children")
    found = [pid for task in tasks for pid in task.read_text().split()]
    return [int(pid) for pid in found if module in Path(f"/proc/{pid}/cmdline").read_text()]
