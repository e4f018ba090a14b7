"""Interleaving: a unit's clicks on merged lists become one vote."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import msgpack
from sqlalchemy import bindparam, select

from rampgate.evidence import batch
from rampgate.spec.stages import InterleaveStage
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.store import outcomes
from rampgate.store.bulk import Upsert, among, table_of
from rampgate.store.cohorts import StoredCohort, StoredUnit
from rampgate.store.outcomes import SKEW, NewOutcome
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.tables import ImpressionRow, UnitRow
from rampgate.store.windows import AttributionWindow, admit, first_exposures

_shown = table_of(ImpressionRow)
_ADD = Upsert(ImpressionRow, "cohort request unit teams")
_VOTE = Upsert(UnitRow, "cohort unit vote", replace="vote")
_UNITS = select(_shown.c.unit).where(
    _shown.c.cohort == bindparam("owner"), among(_shown.c.request, "keys")
)
# The addition keeps a planner from walking the whole cohort by primary key.
_LISTS = select(_shown.c.request, _shown.c.unit, _shown.c.teams).where(
    among(_shown.c.unit, "keys"), _shown.c.cohort + 0 == bindparam("owner")
)
_TEAMS = msgpack.Decoder(dict[str, int])
_LEAD = {CANDIDATE: 1, CONTROL: -1}


class VoteWindow(AttributionWindow):
    def __init__(self, book: RunEvidence, cohort: StoredCohort, stage: InterleaveStage) -> None:
        super().__init__(book, cohort, 0, stage.event, stage.window)

    def show(self, impressions: Sequence[batch.Impression], now: float) -> None:
        known = self.cohort.units({shown.unit for shown in impressions})
        exposed = first_exposures(((i.unit, CANDIDATE, i.time) for i in impressions), known, now)
        units = known | exposed
        timely = [i for i in impressions if i.time <= units[i.unit].seen + self.length + SKEW]
        rows = [(self.cohort.id, self._request(i), i.unit, msgpack.encode(i.teams)) for i in timely]
        _ADD(self.book.connection, rows)
        self.cohort.write({}, exposed)
        admit([self], exposed, known)
        self.revise({i.unit for i in timely if units[i.unit].seen <= self.cursor.settled_to})

    def affected(self, arrivals: Mapping[str, list[NewOutcome]]) -> set[int]:
        late = self.late(arrivals.get(self.event, ()))
        if not (requests := [click.request for click in late if click.request is not None]):
            return set()
        wanted = {"owner": self.cohort.id, "keys": requests}
        return set(self.book.connection.scalars(_UNITS, wanted))

    def settle(self, units: Sequence[StoredUnit]) -> None:
        leads, votes, rows = self._leads(units), self.exposures.votes, []
        for unit in units:
            lead = leads.get(unit.key, 0)
            vote = None if lead == 0 else CANDIDATE if lead > 0 else CONTROL
            if vote != unit.vote:
                rows.append((self.cohort.id, unit.key, vote))
                for arm in _LEAD:
                    votes[arm] = votes.get(arm, 0) + (vote == arm) - (unit.vote == arm)
        _VOTE(self.book.connection, rows)

    def _leads(self, units: Sequence[StoredUnit]) -> dict[int, int]:
        """By unit: the candidate's chosen items less stable's. An item counts once a list."""
        firsts = {unit.key: unit.seen for unit in units}
        wanted = {"owner": self.cohort.id, "keys": sorted(firsts)}
        lists = {row.request: row for row in self.book.connection.execute(_LISTS, wanted).all()}
        chosen = {
            (click.request, click.item)
            for click in outcomes.by_request(self.book.tx, self.event, lists)
            if click.item
            and (click.amount is None or click.amount > 0)
            and -SKEW <= click.time - firsts[lists[click.request].unit] <= self.length
        }
        leads: dict[int, int] = defaultdict(int)
        for request, item in chosen:
            if (team := _TEAMS.decode(lists[request].teams).get(item)) is not None:
                leads[lists[request].unit] += _LEAD.get(team, 0)
        return leads

    def _request(self, impression: batch.Impression) -> int:
        return outcomes.request_key(self.book.tx, impression.request)


def vote_window(book: RunEvidence, cohort: StoredCohort) -> VoteWindow | None:
    stage = cohort.stage and cohort.stage.interleave
    return VoteWindow(book, cohort, stage) if stage else None
