"""Units wait, in order of first exposure, for their windows to close. Then a unit's events become
its value on an outcome metric, and its clicks on interleaved lists become its vote.

Taking units in that order, whatever their arm, means that what has been settled at any moment is
a fair sample: the run as it stood some time ago.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import msgpack

from rampgate.attribution.outcomes import CLOCK_LAG, event_key
from rampgate.attribution.storage import (
    Amounts,
    ArmOutcomes,
    Exposures,
    NewOutcomes,
    RunStorage,
    StoredUnit,
    Units,
)
from rampgate.evidence.batch import Impression
from rampgate.evidence.fold import UnitOutcome
from rampgate.routing import CANARY, Cohort
from rampgate.spec.sources import OutcomeSource
from rampgate.spec.stages import InterleaveStage
from rampgate.spec.state import CANDIDATE, CONTROL

OUTCOMES_A_STEP = 20_000
"""Settling a unit reads all of its outcomes, so a step takes fewer units where they have many."""

_TEAMS = msgpack.Decoder(dict[str, int])
_LEAD = {CANDIDATE: 1, CONTROL: -1}


class AttributionWindow(ABC):
    """A span after each unit's first exposure, whose outcomes become one value."""

    def __init__(
        self, storage: RunStorage, cohort: Cohort, index: int, event: str, length: float
    ) -> None:
        self.storage = storage
        self.cohort = cohort
        self.event = event
        self.length = length
        self.exposures = storage.progress.exposures.setdefault(cohort.name, Exposures())
        self.cursor = self.exposures.cursor(index)

    @abstractmethod
    def settle(self, units: Sequence[StoredUnit], entering: bool) -> None:
        """Work out these units' values from all their outcomes, in place of any earlier ones.
        They are `entering` if they have not been settled from their present first exposures."""

    @abstractmethod
    def affected(self, arrived: NewOutcomes) -> set[int]:
        """The units, perhaps settled already, that these outcomes are about."""

    def sweep(self, arrived: NewOutcomes) -> None:
        """Take in the outcomes that follow the run's `swept` serial."""
        self.revise(self.affected(arrived))

    def withdraw(self, units: Sequence[StoredUnit]) -> None:
        """Take out units as they stood before an earlier exposure turned up."""
        for unit in units:
            self.cursor.count(unit.exposed_at, -1)

    def advance(self, now: float, alive_until: float | None, limit: int) -> bool:
        """Settle up to about `limit` units that are due, and say whether more may be. A unit is
        due once its window has closed, if the feed has been alive since its first exposure."""
        cursor = self.cursor
        self._count_closed(now)
        if alive_until is None or alive_until <= cursor.settled_to:
            return False
        if cursor.settled == cursor.closed:
            return False
        until = min(cursor.closed_to, alive_until)
        units = self.storage.exposed_between(self.cohort, cursor.settled_to, until, limit)
        taken = len(self._for_one_step([unit.key for unit in units]))
        more = taken < len(units) or taken == limit
        if more:  # The cursor cannot stop between units of the same time.
            last = units[taken - 1].exposed_at
            ties = self.storage.exposed_between(self.cohort, math.nextafter(last, -math.inf), last)
            units = [unit for unit in units if unit.exposed_at < last] + ties
        if units:
            self.settle(units, entering=True)
            cursor.settled_to = units[-1].exposed_at
            cursor.settled += len(units)
        return more

    def revise(self, keys: Collection[int], entering: bool = False) -> None:
        """Settle whichever of these units are behind the cursor."""
        if behind := self._settled(keys):
            self.settle(behind, entering)

    def _for_one_step(self, keys: list[int]) -> list[int]:
        while len(keys) > 1 and self.storage.outcomes.exceed(keys, OUTCOMES_A_STEP):
            keys = keys[: len(keys) // 2]
        return keys

    def _settled(self, keys: Collection[int]) -> list[StoredUnit]:
        return list(filter(self._is_settled, self.storage.units(self.cohort, keys).values()))

    def _is_settled(self, unit: StoredUnit) -> bool:
        return unit.exposed_at is not None and unit.exposed_at <= self.cursor.settled_to

    def _late(self, arrived: NewOutcomes, event: str) -> list[tuple[int | None, int | None]]:
        """The unit and request of each outcome that is old enough to fall in a settled window.
        Prompt ones never are."""
        end = self.cursor.settled_to + self.length
        outcomes = arrived.get(event_key(event), ())
        return [(unit, request) for time, unit, request, _ in outcomes if time <= end]

    def _count_closed(self, now: float) -> None:
        cursor = self.cursor
        if cursor.closed < self.exposures.units:
            count, last = self.storage.count_exposed(
                self.cohort, cursor.closed_to, now - self.length
            )
            if count:
                cursor.closed_to = last
                cursor.closed += count


class OutcomeWindow(AttributionWindow):
    def __init__(
        self, storage: RunStorage, cohort: Cohort, metric: int, source: OutcomeSource
    ) -> None:
        super().__init__(storage, cohort, metric, source.event, source.window)
        self._metric = metric
        self._aggregate = source.aggregate
        self._primary = storage.run.plan.primary if metric == 0 else None

    def affected(self, arrived: NewOutcomes) -> set[int]:
        late = self._late(arrived, self.event)
        if self._primary and self._primary.covariate:
            late += self._late(arrived, self._primary.covariate)
        return {unit for unit, _ in late if unit is not None}

    def sweep(self, arrived: NewOutcomes) -> None:
        """Units are only noted, so that one with a thousand late outcomes is revised once."""
        if not self.cursor.settled:
            return
        keys = self.affected(arrived)
        if self.cohort.name == CANARY:
            outcomes = arrived.get(event_key(self.event), ())
            keys |= {unit for _, unit, _, untimed in outcomes if untimed and unit is not None}
        for unit in self._settled(keys.difference(self.cursor.unrevised)):
            self.cursor.unrevised[unit.key] = self.storage.progress.swept

    def catch_up(self, limit: int) -> None:
        """Revise up to `limit` of the units that sweeps have noted."""
        if keys := self._for_one_step(list(itertools.islice(self.cursor.unrevised, limit))):
            units = self._settled(keys)
            found = self._outcomes_of(units)
            self._take_out(units, found)
            self._count_in_arms(units, found, +1)
            self._set_values(units, found)

    def withdraw(self, units: Sequence[StoredUnit]) -> None:
        super().withdraw(units)
        settled = list(filter(self._is_settled, units))
        self._take_out(settled, self._outcomes_of(settled))

    def settle(self, units: Sequence[StoredUnit], entering: bool) -> None:
        found = self._outcomes_of(units)
        if entering:
            self._count_in_arms(units, found, +1)
        self._set_values(units, found)

    def _take_out(self, units: Sequence[StoredUnit], found: Mapping[int, Amounts]) -> None:
        self._count_in_arms(units, found, -1)
        for unit in units:
            self.cursor.unrevised.pop(unit.key, None)

    def _set_values(self, units: Sequence[StoredUnit], found: Mapping[int, Amounts]) -> None:
        exposed_at = {unit.key: unit.exposed_at for unit in units}
        before = covariates(self.storage, self.cohort, exposed_at) if self._primary else {}
        silent = self._value([])
        values = []
        for unit in units:
            covariate = before.get(unit.key, 0.0)
            value = UnitOutcome(unit.key, unit.arm, unit.exposed_at, *silent, covariate)
            if unit.key in found:
                self._count(value, found[unit.key])
            values.append(value)
        self.storage.set_values(self.cohort, self._metric, values, units)

    def _outcomes_of(self, units: Sequence[StoredUnit]) -> dict[int, Amounts]:
        if not units:
            return {}
        until = max(unit.exposed_at for unit in units) + self.length
        return self.storage.outcomes.by_unit(self.event, [unit.key for unit in units], until)

    def _count(self, value: UnitOutcome, outcomes: Amounts) -> None:
        events = self._in_window(value.time, outcomes)
        value.n, value.y = self._value(self._after_burn_in(events))
        if self._primary:
            value.events = [(max(age, 0.0), amount) for age, amount in events]

    def _count_in_arms(
        self, units: Sequence[StoredUnit], found: Mapping[int, Amounts], sign: int
    ) -> None:
        """Add, or take out, what these units' swept outcomes show. That can be worked out again
        whenever it must be taken out, so nothing is kept for each unit."""
        if self.cohort.name != CANARY:
            return
        for unit in (unit for unit in units if unit.key in found):
            serial = self.cursor.unrevised.get(unit.key, self.storage.progress.swept)
            outcomes = [outcome for outcome in found[unit.key] if outcome[2] <= serial]
            events = self._in_window(unit.exposed_at, outcomes)
            closes = unit.exposed_at + self.length
            late = [amount for time, amount, _, untimed in outcomes if untimed and time > closes]
            counted = self._after_burn_in(events)
            n, y = self._value(counted)
            whole_n, whole_y = self._value(counted + late)
            arm = self.cursor.arms.setdefault(unit.arm, ArmOutcomes())
            arm.add(bool(events), whole_n - n, whole_y - y, sign)

    def _in_window(self, exposed_at: float, outcomes: Amounts) -> list[tuple[float, float]]:
        """Each as its seconds since the first exposure, and its amount."""
        opens = exposed_at - CLOCK_LAG
        closes = exposed_at + self.length
        return [(time - exposed_at, y) for time, y, _, _ in outcomes if opens <= time <= closes]

    def _after_burn_in(self, events: list[tuple[float, float]]) -> list[float]:
        burn_in = self._primary.burn_in if self._primary else None
        return [amount for age, amount in events if age >= (burn_in or -CLOCK_LAG)]

    def _value(self, amounts: list[float]) -> tuple[float, float]:
        """As `UnitOutcome.n` and `y`. A unit with no events is left out of a mean."""
        if self._aggregate == "mean":
            return (1.0, sum(amounts) / len(amounts)) if amounts else (0.0, 0.0)
        if self._aggregate == "any":
            return 1.0, float(max(amounts, default=0) > 0)
        return 1.0, sum(amounts, 0.0)


class VoteWindow(AttributionWindow):
    def __init__(self, storage: RunStorage, cohort: Cohort, stage: InterleaveStage) -> None:
        super().__init__(storage, cohort, 0, stage.event, stage.window)

    def add_impressions(self, impressions: Sequence[Impression], now: float) -> None:
        known = self.storage.units(self.cohort, {shown.unit for shown in impressions})
        exposed = first_exposures(((i.unit, CANDIDATE, i.time) for i in impressions), known, now)
        units = known | exposed
        timely = [
            i for i in impressions if i.time <= units[i.unit].exposed_at + self.length + CLOCK_LAG
        ]
        self.storage.add_impressions(self.cohort, timely, exposed)
        admit([self], exposed, known)
        self.revise({shown.unit for shown in timely if self._is_settled(units[shown.unit])})

    def affected(self, arrived: NewOutcomes) -> set[int]:
        late = self._late(arrived, self.event)
        requests = [request for _, request in late if request is not None]
        return self.storage.units_shown(self.cohort, requests) if requests else set()

    def settle(self, units: Sequence[StoredUnit], entering: bool) -> None:
        leads = self._leads(units)
        counts = self.exposures.votes
        changed = {}
        for unit in units:
            vote = None
            if leads[unit.key]:
                vote = CANDIDATE if leads[unit.key] > 0 else CONTROL
            if vote != unit.vote:
                changed[unit.key] = vote
                for arm in _LEAD:
                    counts[arm] = counts.get(arm, 0) + (vote == arm) - (unit.vote == arm)
        self.storage.set_votes(self.cohort, changed)

    def _leads(self, units: Sequence[StoredUnit]) -> defaultdict[int, int]:
        """By unit: the candidate's chosen items less stable's. An item counts once a list."""
        exposed_at = {unit.key: unit.exposed_at for unit in units}
        shown = self.storage.impressions(self.cohort, exposed_at)
        leads: defaultdict[int, int] = defaultdict(int)
        counted = set()
        for click in self.storage.outcomes.by_request(self.event, shown):
            unit, teams = shown[click.request]
            timely = -CLOCK_LAG <= click.time - exposed_at[unit] <= self.length
            chosen = click.amount is None or click.amount > 0
            if click.item and timely and chosen and (click.request, click.item) not in counted:
                counted.add((click.request, click.item))
                if (team := _TEAMS.decode(teams).get(click.item)) is not None:
                    leads[unit] += _LEAD.get(team, 0)
        return leads


def outcome_windows(storage: RunStorage, cohort: Cohort) -> list[OutcomeWindow]:
    """None in a cohort whose users never met the candidate's answers apart from stable's."""
    metrics = () if cohort.paired else enumerate(storage.run.plan.metrics)
    return [OutcomeWindow(storage, cohort, index, m.outcome) for index, m in metrics if m.outcome]


def vote_window(storage: RunStorage, cohort: Cohort) -> VoteWindow | None:
    interleave = cohort.stage.interleave if cohort.stage else None
    return VoteWindow(storage, cohort, interleave) if interleave else None


def covariates(
    storage: RunStorage, cohort: Cohort, exposed_at: Mapping[int, float]
) -> dict[int, float]:
    """Each unit's total of the primary's covariate before its first exposure."""
    primary = storage.run.plan.primary
    if not (primary and primary.covariate and exposed_at):
        return {}
    if cohort.stage:
        # Its units may have met the candidate in the canary, and a covariate that held the
        # effect would subtract it.
        exposed_at = dict.fromkeys(exposed_at, storage.run.started_at)
    # What the window claims as clock skew must not also count as history.
    same = primary.outcome and event_key(primary.outcome.event) == event_key(primary.covariate)
    gap = CLOCK_LAG if same else 0.0
    found = storage.outcomes.by_unit(primary.covariate, exposed_at, max(exposed_at.values()))
    return {
        key: sum(amount for time, amount, _, _ in events if time < exposed_at[key] - gap)
        for key, events in found.items()
    }


def first_exposures(
    exposures: Iterable[tuple[int, int, float]], known: Units, now: float
) -> dict[int, StoredUnit]:
    """Of (unit, arm, time), those that are a unit's first. Batches come from several routers and
    long requests end late, so an earlier exposure may turn up after a later one."""
    exposed: dict[int, StoredUnit] = {}
    for key, arm, time in exposures:
        exposed_at = time if time < now else now
        before = exposed.get(key) or known.get(key)
        if before is None or before.exposed_at is None:
            exposed[key] = StoredUnit(key, before.state if before else None, exposed_at, arm)
        elif exposed_at < before.exposed_at:
            exposed[key] = StoredUnit(key, before.state, exposed_at, before.arm)
    return exposed


def admit(windows: Sequence[AttributionWindow], exposed: Units, known: Units) -> None:
    """Count first exposures that were just written, and settle those that the cursors passed."""
    if not (windows and exposed):
        return
    moved = [known[key] for key in exposed if key in known and known[key].exposed_at is not None]
    windows[0].exposures.units += len(exposed) - len(moved)
    for window in windows:
        cursor = window.cursor
        behind = [unit for unit in exposed.values() if unit.exposed_at <= cursor.closed_to]
        window.withdraw(moved)
        for unit in behind:
            cursor.count(unit.exposed_at, +1)
        passed = [unit.key for unit in behind if unit.exposed_at <= cursor.settled_to]
        window.revise(passed, entering=True)
