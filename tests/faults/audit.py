"""The database's counts for a run, beside the models' and the application's own."""

import time
from dataclasses import dataclass

from sqlalchemy import func, select

from rampgate.routing import CANARY
from rampgate.spec.state import CANDIDATE
from rampgate.store.tables import OutcomeRow
from tests.faults.observations import measure_until
from tests.faults.promises import COUNTS, OUTCOMES


@dataclass
class Count:
    check: str
    name: str
    stored: float
    seen: float
    reported: float = 0
    """How many the product says may be missing."""

    @property
    def right(self):
        return self.stored == self.seen or 0 < self.seen - self.stored <= self.reported

    def __str__(self):
        gap = f", up to {self.reported:,.0f} reported lost" if self.reported else ""
        return f"{self.stored:,.0f} of {self.seen:,} {self.name} are stored{gap}"


def audit(scenario):
    """With the clients at rest, so that both sides stand still."""
    with scenario.clients.resting():
        scenario.application.note(
            "nobody", time.time(), 0
        )  # The feed is alive, though no one buys.
        status = scenario.installation.status()
        counts = measure_until(
            lambda: list(_counts(scenario, status)), lambda c: all(n.right for n in c)
        )
    for count in counts:
        scenario.results.record(count.check, count.right, f"run {status.run}: {count}")
    return counts[0]


def _counts(scenario, status):
    installation = scenario.installation
    application = scenario.application
    evidence = installation.store.evidence.gather(installation.key, status.state.run, time.time())
    calls = [call for call in scenario.models.calls if call.time >= scenario.run_began]
    live = [call for call in calls if not call.mirrored]
    lost = evidence.coverage.lost
    yield Count(COUNTS, "requests", evidence.coverage.matched, len(live), lost)
    stored = sum(sums.requests.get(CANDIDATE, 0) for sums in evidence.cohorts.values())
    yield Count(COUNTS, "calls to v2", stored, sum(call.model == "v2" for call in calls), lost)
    canary = evidence.cohorts[CANARY]
    users = {call.user for call in live if call.model == "v2"}
    yield Count(COUNTS, "users of v2", canary.enrolled[CANDIDATE], len(users), lost)

    with installation.store.database.read() as connection:
        rows = connection.scalar(select(func.count()).select_from(OutcomeRow))
    yield Count(OUTCOMES, "acknowledged outcomes", rows, len(application.acknowledged))
    sales = sum(sale.model == "v2" for sale in application.sales)
    missing = max(len(live) - evidence.coverage.matched, 0)
    bought = round(canary.metrics[0].arm(CANDIDATE).total)
    yield Count(OUTCOMES, "buyers from v2", bought, sales, min(missing, lost))
