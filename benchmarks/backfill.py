"""An automatic rollback, and the controller's memory, beside a backfill of outcomes.

    python -m benchmarks.backfill [--database sqlite|postgresql] [--shape NAME] [--outcomes N]

`rampgate run` serves a canary whose policy counts the backfill's event. While the backfill lasts,
the candidate starts to fail, is rolled back, and is retried, again and again. The time runs from
its first failed answer until the status says RolledBack, so it includes gathering the evidence. The
memory is the peak resident size of the controller's process. The senders honour Retry-After, and
at the end the database must hold each outcome once.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rampgate.store.store import Store
from tests.support.models import ModelServer, Reply
from tests.support.postgres import Postgres
from tests.support.processes import eventually
from tests.support.standalone import Standalone
from tests.support.store import count_rows

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "5pp"},
        {
            "name": "bought",
            "outcome": {"event": "bought", "window": "1s"},
            "better": "higher",
            "margin": "90pp",
        },
    ],
    "stages": [{"canary": {"percent": 50, "duration": "1h"}}],
}
HEALTHY_SECONDS = 2.0
SLOW_UPLOAD_BYTES = 64 * 1024
"""Every tenth of a second."""


class Shape(NamedTuple):
    post: int
    """Outcomes in one post."""
    senders: int
    slow_upload: bool = False
    """The first post trickles in."""
    readers: int = 0
    """Who ask for the report, the history and the dashboard without pause."""
    units: int | None = None
    """That the outcomes are spread over. By default each has its own."""


SHAPES = {
    "large": Shape(200_000, 9),
    "small": Shape(500, 32),
    "slow": Shape(200_000, 9, slow_upload=True),
    "readers": Shape(200_000, 9, readers=8),
    "few-units": Shape(200_000, 9, units=2000),
}


def bodies(total, shape):
    line = '{"unit":"user-%d","event":"bought","time":%d,"id":"order-%d"}\n'
    now, units = time.time(), shape.units or total
    for start in range(0, total, shape.post):
        numbers = range(start, min(start + shape.post, total))
        yield "".join(line % (n % units, now, n) for n in numbers).encode()


def call(url, method="GET", body=None, headers=()):
    host, _, path = url.removeprefix("http://").partition("/")
    with contextlib.closing(http.client.HTTPConnection(host, timeout=600)) as connection:
        connection.request(method, f"/{path}", body, dict(headers))
        answer = connection.getresponse()
        return answer, answer.read()


def trickled(body):
    for start in range(0, len(body), SLOW_UPLOAD_BYTES):
        time.sleep(0.1)
        yield body[start : start + SLOW_UPLOAD_BYTES]


def post(run, body, slowly):
    """How many were stored, and the seconds that each 429 took."""
    refusals = []
    while True:
        began = time.perf_counter()
        answer, text = call(f"{run.api}/outcomes", "POST", trickled(body) if slowly else body)
        if answer.status != 429:
            assert answer.status == 200, text
            return json.loads(text)["stored"], refusals
        refusals += [] if slowly else [time.perf_counter() - began]
        time.sleep(int(answer.getheader("retry-after")))


class Drill:
    """Users at about 200 requests a second, and a candidate that fails when it is told to."""

    def __init__(self):
        self.failing, self.first_failure, self.over = False, None, False

    def answer(self, usual, request):
        if not self.failing:
            return usual(request)
        self.first_failure = self.first_failure or time.perf_counter()
        return Reply(status=500)

    def users(self, run):
        with contextlib.closing(http.client.HTTPConnection(run.router[7:])) as connection:
            for user in itertools.takewhile(lambda _: not self.over, itertools.count()):
                headers = {"x-user-id": f"user-{user % 2000}", "content-type": "application/json"}
                connection.request("POST", "/predict", "{}", headers)
                connection.getresponse().read()
                time.sleep(0.004)

    def read(self, run):
        pages = (f"{run.api}/report", f"{run.api}/history", f"{run.admin}/metrics", f"{run.admin}/")
        for page in itertools.takewhile(lambda _: not self.over, itertools.cycle(pages)):
            call(page)

    def roll_back(self, run):
        """The seconds that the rollback took, and those that the retry's answer took."""
        eventually(lambda: run.status()["stage"]["percent"])
        time.sleep(HEALTHY_SECONDS)
        self.failing, self.first_failure = True, None
        status = eventually(lambda: (s := run.status())["phase"] == "RolledBack" and s, 120, 0.02)
        rolled_back = time.perf_counter()
        assert status["reason"] == "GuardrailBreached", status
        self.failing = False
        retry = {"retry": {"run": status["run"]}}
        run.client.post(f"{run.api}/commands", json=retry).raise_for_status()
        answered = time.perf_counter()
        run.until(run=status["run"] + 1)
        return rolled_back - self.first_failure, answered - rolled_back


def measure(shape, total, folder, database):
    posts, drill = list(bodies(total, shape)), Drill()
    with contextlib.ExitStack() as stack:
        stable, candidate = (stack.enter_context(ModelServer()) for _ in range(2))
        usual = candidate.answer
        candidate.answer = lambda request: drill.answer(usual, request)
        rollout = {
            "stable": {"name": "v1", "url": stable.url},
            "candidate": {"name": "v2", "url": candidate.url},
        }
        run = stack.enter_context(Standalone(folder, POLICY, rollout, f"--database={database}"))
        clients = stack.enter_context(ThreadPoolExecutor(1 + shape.readers))
        stack.callback(setattr, drill, "over", True)
        clients.submit(drill.users, run)
        alone = [drill.roll_back(run)[0] for _ in range(3)]

        for _ in range(shape.readers):
            clients.submit(drill.read, run)
        began = time.perf_counter()
        senders = stack.enter_context(ThreadPoolExecutor(shape.senders))
        sent = [
            senders.submit(post, run, body, shape.slow_upload and body is posts[0])
            for body in posts
        ]
        rounds = []
        while not all(each.done() for each in sent):
            rounds.append(drill.roll_back(run))
        seconds = time.perf_counter() - began
        memory = Path(f"/proc/{run.process.pid}/status").read_text()
    stored, refusals = zip(*(each.result() for each in sent), strict=True)
    with contextlib.closing(Store(database)) as store:
        assert sum(stored) == count_rows(store, "reports") == total
    rollbacks, commands = zip(*rounds, strict=True)
    refused = list(itertools.chain(*refusals))
    return (
        f"rollback: alone {statistics.median(alone):.2f} s, median "
        f"{statistics.median(rollbacks):.2f} s, longest of {len(rounds)} {max(rollbacks):.2f} s; "
        f"memory {int(re.findall(r'VmHWM:.*?([0-9]+)', memory)[0]) * 1024 / 1e6:.0f} MB; "
        f"longest command {max(commands):.2f} s; "
        f"longest of {len(refused)} refusals {max(refused, default=0):.2f} s; "
        f"{total:,} outcomes in {seconds:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--outcomes", type=int, default=2_000_000)
    options = parser.parse_args()
    for kind in options.database or ["sqlite", "postgresql"]:
        for name in options.shape or SHAPES:
            with contextlib.ExitStack() as stack, contextlib.redirect_stdout(None):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                database = f"sqlite:///{folder}/rampgate.db"
                if kind == "postgresql":
                    database = stack.enter_context(Postgres()).database()
                figures = measure(SHAPES[name], options.outcomes, folder, database)
            print(f"{kind}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
