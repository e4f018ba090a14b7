"""Resumes a stored run with `rampgate run`, and reads it through the HTTP API.

The release went through these same steps when the fixtures were made, and `expected.json` holds
what it showed. The clock is set back to the fixtures' time, so that they never expire.
"""

import base64
import contextlib
import fcntl
import json
import os
import sqlite3
import tempfile
import time
from pathlib import Path

import msgspec
import psycopg
import yaml

from rampgate.evidence.batch import Batch
from tests.support.judge_server import leaning
from tests.support.models import ModelServer, Reply
from tests.support.standalone import Standalone

FIXTURES = Path(__file__).with_name("fixtures")
PORT = 18471
"""A version's identity includes its address, so the stored backends cannot move."""
USERS = [f"user-{number}" for number in range(40)]
RESUMED_AFTER = 900
"""Seconds from a dump to the restart. The outcome windows that were open have closed by then."""


def fixture(name, file):
    return json.loads((FIXTURES / name / file).read_text())


class Outside:
    """Both models, the judge and the webhook."""

    def __init__(self, webhook_status=200):
        self.webhook_status, self.notified = webhook_status, []

    def answer(self, request):
        if request.path.startswith("/judge"):
            return leaning(0.02 if b"poor" in request.body else 0.98)
        if request.path == "/webhook":
            self.notified.append(request.headers["webhook-id"])
            return Reply(status=self.webhook_status)
        number = request.json.get("number", 1) + request.path.startswith("/v2")
        text = "poor" if number % 7 == 0 else "fine"
        body = {"prediction": int(number % 5 > 0), "score": 10 + number % 11, "text": text}
        return Reply(body, 500 if number % 29 == 0 else 200)

    @contextlib.contextmanager
    def serving(self):
        with open(Path(tempfile.gettempdir(), f"rampgate-{os.getuid()}-{PORT}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with ModelServer(self.answer, PORT):
                yield self


def clock_at(moment):
    """The environment of a process whose clock reads `moment` now."""
    paths = [str(Path(__file__).with_name("clock")), os.environ.get("PYTHONPATH")]
    shift = moment - time.time()
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CLOCK_SHIFT": str(shift)}


def restore(name, folder, postgres):
    """The URL of a new database that holds the fixture's dump."""
    dump = (FIXTURES / name / "database.sql").read_text()
    if name.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(folder / "rampgate.db")) as connection:
            connection.executescript(dump)
        return f"sqlite:///{folder}/rampgate.db"
    url = postgres.database()
    with psycopg.connect(url) as connection:
        connection.execute(dump)
    return url


def rampgate_run(folder, database, moment):
    env = clock_at(moment) | {"WEBHOOK_SECRET": "not-a-secret"}
    if database.startswith("postgresql"):
        _shift_server_clock(database, env["CLOCK_SHIFT"])
    policy, rollout = yaml.safe_load_all((FIXTURES / "rollout.yaml").read_text())
    arguments = (f"--database={database}", f"--config={FIXTURES / 'config.yaml'}")
    return Standalone(folder, policy["spec"], rollout["spec"], *arguments, env=env)


def _shift_server_clock(url, shift):
    """Controllers keep the server's time, so its function is shadowed in this database."""
    with psycopg.connect(url) as connection:
        connection.execute(
            "CREATE SCHEMA IF NOT EXISTS clock;"
            "CREATE OR REPLACE FUNCTION clock.clock_timestamp() RETURNS timestamptz "
            f"RETURN pg_catalog.clock_timestamp() + make_interval(secs => {shift});"
            f"ALTER DATABASE {connection.info.dbname} SET search_path = public, clock, pg_catalog"
        )


def steps(name, up, outside):
    """Acts on the resumed run, and yields the name of each thing to compare with its reader."""

    def get(path):
        return up.client.get(f"{up.api}/{path}").raise_for_status()

    def captures():
        return sorted(map(json.loads, get("captures").text.splitlines()), key=lambda c: c["id"])

    def figures():
        return _figures(up.status())

    dumped_at = fixture(name, "inputs.json")["dumpedAt"]
    yield "history", lambda: [e for e in get("history").json() if e["time"] <= dumped_at]
    yield "captures", captures
    yield "grades", lambda: sorted(get("review?limit=1000").json(), key=lambda g: g["id"])
    stored = {entry["id"] for entry in get("history").json() if entry["time"] <= dumped_at}
    yield (
        "notified",
        lambda: sorted({id for id in outside.notified if any(s in id for s in stored)}),
    )

    # A released router's evidence gets no interval, until it is a small part of the whole.
    run = msgspec.msgpack.decode(base64.b64decode(fixture(name, "batches.json")[0]["body"]))["run"]
    upgraded = Batch(
        "upgraded", 1, dumped_at + RESUMED_AFTER, "", run,
        closing=True, counts_endings=True, matched=2**40,
    )  # fmt: skip
    up.client.post(
        f"{up.api}/evidence", content=msgspec.msgpack.encode(upgraded)
    ).raise_for_status()

    # Windows count only once the feed shows life. The labels are of stored predictions.
    up.report([{"unit": "nobody", "event": "resolved"}, *fixture(name, "inputs.json")["labels"]])
    yield "sums", figures
    yield (
        "repeated outcome",
        _constant(up.report({"unit": "x", "event": "resolved", "id": "first"})),
    )

    for batch in fixture(name, "batches.json"):
        body = base64.b64decode(batch["body"])
        up.client.post(
            f"{up.api}/evidence", content=body, headers=batch["headers"]
        ).raise_for_status()
    yield "sums with the batches", figures
    yield "captures with the batches", lambda: [capture["id"] for capture in captures()]
    yield "arms", _constant({user: up.ask(user).headers["x-rampgate-backend"] for user in USERS})


def _constant(value):
    return lambda: value


def _figures(status):
    """Counts, means and intervals, which between them depend on a cohort's sums and squares."""
    shown = ("control", "candidate", "difference", "interval", "margin", "effect", "judge")
    figures = {field: status[field] for field in ("run", "planHash", "serving", "candidate")}
    figures["stage"] = {field: status["stage"][field] for field in ("index", "kind", "percent")}
    figures["metrics"] = {m["name"]: {f: m[f] for f in shown if f in m} for m in status["metrics"]}
    return json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 8))
