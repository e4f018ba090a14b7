"""A run, with a router and an application that feed it."""

import secrets

from sqlalchemy import text

from rampgate.attribution.outcomes import Outcome
from rampgate.evidence.batch import Batch, CohortBatch, Increment, RedactedExchange
from rampgate.routing import unit_key
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, Run, State, Version
from rampgate.spec.status import Status

KEY, OTHER = Key("shop", "ranker"), Key("bank", "ranker")
SECRET = "secret"
T = 1_800_000_000.0
DAY = 86_400
ERRORS = {"name": "errors", "errors": {}, "margin": "1pp"}
STABLE, NEW = (Version(backend={"name": n, "url": f"http://{n}"}, identity=n) for n in ("v1", "v2"))


def outcome_metric(aggregate="any", **fields):
    source = {"event": "sale", "window": "100s", "aggregate": aggregate}
    return {"name": "sales", "outcome": source, "better": "higher", "effect": "5%"} | fields


def new_run(started_at=T, **policy):
    """In its last stage. Shadow is cohort `stage-0`."""
    stages = [{"shadow": {}}, {"canary": {"percent": 50}}]
    plan = PolicySpec.model_validate(
        {"unit": {"header": "x-user"}, "guardrails": [ERRORS], "stages": stages} | policy
    )
    return Run(
        id=secrets.token_hex(4), salt="salt", plan=plan, control=STABLE, candidate=NEW,
        started_at=started_at, entered_at=started_at, stage=len(plan.stages) - 1, share=0.5,
    )  # fmt: skip


def status_of(run, number=1, **fields):
    state = State(key=SECRET, declared="v1", serving=STABLE, run=run)
    return Status(run=number, state=state, **fields)


def entry(id, run=1):
    return HistoryEntry(
        id=id, time=T, run=run, kind="hold", phase="Holding", reason="R", message=id
    )


def key_of(user):
    return unit_key(SECRET, str(user).encode())


def posted(user, at, value=1.0, event="sale", **fields):
    return Outcome(None if user is None else str(user).encode(), event, value, T + at, **fields)


def sample(request, at=0, interest="ordinary", cohort="canary", **fields):
    fields = {"capture": True} | fields
    return RedactedExchange(request, cohort, 1, T + at, "/", "question", [], interest, **fields)


def count_rows(store, table):
    with store.database.read() as connection:
        return connection.scalar(text(f"SELECT count(*) FROM {table}"))


class StoredRun:
    """Times are seconds after T."""

    def __init__(self, store, key=KEY, run=None, number=1, boot="boot", **policy):
        self.store, self.key, self.boot, self.sequence = store, key, boot, 0
        self.run = run or new_run(**policy)
        store.runs.open(key, number, self.run)

    def batch(self, at=0, **fields):
        self.sequence += 1
        usual = {"boot": self.boot, "sequence": self.sequence, "revision": "r", "run": self.run.id}
        return Batch(time=T + at, **usual | fields)

    def ingest(self, batch, at=0):
        return self.store.evidence.ingest(self.key, self.run, batch, T + at)

    def ship(self, at=0, **fields):
        return self.ingest(self.batch(at, **fields), at)

    def requests(self, users, at=0, arm=1, cohort="canary", failed=0):
        """One request from each user. The last metric is `errors`."""
        values = [0.0, 0.0] * (len(self.run.plan.metrics) - 1) + [1.0, float(failed)]
        return CohortBatch(cohort, [Increment(key_of(u), arm, T + at, values) for u in users])

    def expose(self, users, at=0, now=None, **options):
        part = self.requests(users, at, **options)
        self.ship(at if now is None else now, cohorts=[part], matched=len(part.increments))

    def post(self, *outcomes, now=None):
        now = max(r.time for r in outcomes) if now is None else T + now
        return self.store.outcomes.add(self.key, SECRET, self.run, outcomes, now)

    def gather(self, at=0):
        return self.store.evidence.gather(self.key, self.run, T + at)

    def sums(self, at=0, metric=0, arm=1, cohort="canary"):
        return self.gather(at).cohorts[cohort].metrics[metric].arms.get(arm)

    def totals(self, *arguments, **options):
        """Units, values and their total."""
        sums = self.sums(*arguments, **options)
        return (sums.units, sums.n, sums.y) if sums else (0, 0, 0)
