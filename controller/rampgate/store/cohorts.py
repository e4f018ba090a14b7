"""One cohort's ledger and unit rows, within a transaction."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, bindparam, select, update

from rampgate.evidence import batch
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.spec.stages import Stage
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.tables import CohortRow, UnitRow

_units, _cohorts = table_of(UnitRow), table_of(CohortRow)

_IN_COHORT = _units.c.cohort == bindparam("owner")

UNITS = select(*(_units.c[name] for name in ("unit", "state", "seen", "arm", "vote"))).where(
    _IN_COHORT
)

_KEYED = UNITS.where(among(_units.c.unit, "keys"))

_STATES = Upsert(UnitRow, "cohort unit state", replace="state")

_EXPOSED = Upsert(UnitRow, "cohort unit state seen arm", replace="state seen arm")

_SAVE = update(_cohorts).where(_cohorts.c.id == bindparam("owner"))


class StoredUnit(Struct, gc=False):
    """A row of UNITS. `seen` and `arm` are None for a unit that has no window."""

    key: int
    state: bytes | None
    seen: Any
    arm: Any
    vote: int | None = None


class StoredCohort:
    def __init__(
        self, connection: Connection, id: int, name: str, stage: Stage | None, stored: bytes
    ) -> None:
        self.connection, self.id, self.name, self.stage = connection, id, name, stage
        self._stored = stored
        self._changed = False

    @cached_property
    def ledger(self) -> CohortSums:
        return CohortSums.from_bytes(self._stored)

    @cached_property
    def paired(self) -> bool:
        """Whether both models answer each request."""
        return bool(self.stage and (self.stage.shadow or self.stage.interleave))

    def units(self, keys: Collection[int]) -> dict[int, StoredUnit]:
        if not keys:
            return {}
        rows = fetch_tuples(self.connection, _KEYED, {"owner": self.id, "keys": sorted(keys)})
        return {row[0]: StoredUnit(*row) for row in rows}

    def touched(self, tally: batch.CohortBatch) -> dict[int, StoredUnit]:
        return self.units({i.unit for i in tally.increments} | {s.unit for s in tally.bad_events})

    def fold(
        self,
        tally: batch.CohortBatch,
        known: Mapping[int, StoredUnit],
        covariates: Mapping[int, float] | None = None,
    ) -> dict[int, bytes]:
        """The units' new states, for `write`."""
        self._changed = True
        return fold(self.ledger, tally, _states(known.values()), covariates)

    def settle(self, metric: int, values: list[UnitOutcome], units: Collection[StoredUnit]) -> None:
        self._changed = True
        self.write(settle(self.ledger, metric, values, _states(units)), {})

    def write(self, states: Mapping[int, bytes], exposed: Mapping[int, StoredUnit]) -> None:
        """`exposed` holds the units whose first exposure is new. In key order, neighbouring rows
        share their pages."""
        plain = [(self.id, key, states[key]) for key in sorted(states) if key not in exposed]
        _STATES(self.connection, plain)
        timed = [
            (self.id, unit.key, states.get(unit.key, unit.state), unit.seen, unit.arm)
            for unit in map(exposed.__getitem__, sorted(exposed))
        ]
        _EXPOSED(self.connection, timed)

    def save(self) -> None:
        if self._changed:
            self.connection.execute(_SAVE, {"owner": self.id, "ledger": self.ledger.to_bytes()})


def _states(units: Collection[StoredUnit]) -> dict[int, bytes]:
    return {unit.key: unit.state for unit in units if unit.state is not None}
