"""What attribution keeps for a run, and the reads and writes that it asks of a store."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from rampgate.attribution.outcomes import FeedPosition
from rampgate.evidence.batch import CohortBatch, Impression, Prediction
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome
from rampgate.routing import Cohort
from rampgate.spec.state import Run


class ArmOutcomes(Struct):
    """What an arm's settled units were posted, beyond their values."""

    reporting: int = 0
    """Units with any outcome in their window."""
    late_n: float = 0.0
    late_y: float = 0.0
    late_yy: float = 0.0
    late_ny: float = 0.0
    """Sums of the n and y that each unit would gain from late outcomes with no time."""

    def add(self, reporting: bool, n: float, y: float, sign: int) -> None:
        self.reporting += sign * reporting
        self.late_n += sign * n
        self.late_y += sign * y
        self.late_yy += sign * y * y
        self.late_ny += sign * n * y


class LabelCounts(Struct):
    """One metric's labels. A label may come before its prediction, so it is given a while."""

    posted: int = 0
    matched: int = 0
    waited: int = 0
    """Those posted that have had their while."""
    waiting: int = 0
    """What `waited` will be, a while after `waiting_since`."""
    waiting_since: float = 0.0


class WindowCursor(Struct):
    """How far one window has come through a cohort's units, in order of first exposure.

    With these counts a look never has to count rows that an earlier look has passed.
    """

    closed_to: float = -math.inf
    closed: int = 0
    settled_to: float = -math.inf
    settled: int = 0
    arms: dict[int, ArmOutcomes] = {}
    """Kept in the canary, from the outcomes that have been swept."""
    unrevised: dict[int, int] = {}
    """Settled units that later outcomes are about, each with the last serial that `arms` has."""

    def count(self, exposed_at: float, change: int) -> None:
        """Allow for a unit that appears, or leaves, behind the cursor."""
        if exposed_at <= self.closed_to:
            self.closed += change
        if exposed_at <= self.settled_to:
            self.settled += change


class Exposures(Struct):
    """One cohort's units that have windows."""

    units: int = 0
    cursors: dict[int, WindowCursor] = {}
    """By window."""
    votes: dict[int, int] = {}
    """By arm."""

    def cursor(self, window: int) -> WindowCursor:
        return self.cursors.setdefault(window, WindowCursor())


class RunProgress(Struct):
    """A run's counters and cursors, stored as one value. A new field needs a default."""

    swept: int
    """The serial of the last outcome that has been applied to what came before it."""
    matched: int = 0
    accounted: int = 0
    """Those of them whose routers counted how they ended. Release 0.1.0 stored none."""
    anonymous: int = 0
    lost: float = 0.0
    shed: int = 0
    unscored: dict[int, int] = {}
    """Predictions, by metric."""
    labelled: int = 0
    """Those of them that have their label."""
    labels: dict[int, LabelCounts] = {}
    """By metric."""
    unknown_events: dict[str, int] = {}
    exposures: dict[str, Exposures] = {}
    """By cohort."""
    reported_until: float = 0.0
    reported_seconds: float = 0.0
    """The time that routers' batches cover, without the silences between them."""


class StoredUnit(Struct, gc=False):
    """`exposed_at` and `arm` are None for a unit that has no window."""

    key: int
    state: bytes | None
    exposed_at: Any
    arm: Any
    vote: int | None = None


class StoredPrediction(Struct, gc=False):
    """`truth` and `due` are None until it has a label."""

    request: int
    prediction: Prediction
    truth: bytes | None = None
    due: float | None = None


class RequestOutcome(Struct, gc=False):
    """A label or a click."""

    request: int
    time: float
    amount: float | None
    truth: bytes
    item: str | None


Units = Mapping[int, StoredUnit]
Amounts = list[tuple[float, float, int, bool]]
"""Each of a unit's outcomes: its time, its amount, its serial, and whether it came with no time."""
NewOutcomes = Mapping[str, list[tuple[float, int | None, int | None, bool]]]
"""By `event_key`: each outcome's time, unit and request, and whether it came with no time. These
are enough to find what it revises."""


class OutcomeReader(Protocol):
    """A rollout's outcomes. Units and requests go by their keys, and events by any spelling."""

    def request_key(self, request: str) -> int: ...
    def feeds(self, events: Collection[str]) -> dict[str, FeedPosition]: ...
    def by_unit(self, event: str, units: Collection[int], until: float) -> dict[int, Amounts]:
        """Those up to a time, and all that came with none."""

    def exceed(self, units: Collection[int], count: int) -> bool:
        """Whether these units have more outcomes than this. It takes no longer if they do."""

    def by_request(self, event: str, requests: Collection[int]) -> list[RequestOutcome]:
        """In order of arrival."""

    def arrived(self, after: int, until: int) -> NewOutcomes:
        """The outcomes in a range of serials."""


class RunStorage(Protocol):
    """One run's evidence, within a transaction. Changes to `progress` are saved with it."""

    run: Run
    progress: RunProgress
    outcomes: OutcomeReader

    def open_cohort(self, name: str) -> Cohort: ...
    def opened_cohorts(self) -> list[Cohort]: ...
    def sums(self, name: str) -> CohortSums: ...

    def units_of(self, batch: CohortBatch) -> Units: ...
    def add_requests(
        self, batch: CohortBatch, known: Units, exposed: Units, covariates: Mapping[int, float]
    ) -> None:
        """`known` is the batch's `units_of`, and `exposed` has those with a new first exposure."""

    def fold(self, batch: CohortBatch) -> None:
        """Add values that became known after their requests, such as labels' scores or grades."""

    def set_values(
        self, cohort: Cohort, metric: int, values: list[UnitOutcome], units: Sequence[StoredUnit]
    ) -> None:
        """In place of any that these units had."""

    def units(self, cohort: Cohort, keys: Collection[int]) -> dict[int, StoredUnit]: ...
    def exposed_between(
        self, cohort: Cohort, after: float, until: float, limit: int | None = None
    ) -> list[StoredUnit]:
        """In order of first exposure."""

    def count_exposed(self, cohort: Cohort, after: float, until: float) -> tuple[int, float]:
        """With the time of the last of them."""

    def add_impressions(self, cohort: Cohort, shown: list[Impression], exposed: Units) -> None: ...
    def impressions(self, cohort: Cohort, units: Collection[int]) -> dict[int, tuple[int, bytes]]:
        """By request: its unit, and its teams as MessagePack."""

    def units_shown(self, cohort: Cohort, requests: list[int]) -> set[int]: ...
    def set_votes(self, cohort: Cohort, votes: Mapping[int, int | None]) -> None: ...

    def predictions(self, metric: int, requests: Collection[int]) -> list[StoredPrediction]: ...
    def due_predictions(self, now: float, limit: int) -> list[StoredPrediction]: ...
    def put_predictions(self, predictions: list[StoredPrediction]) -> None: ...
    def drop_predictions(self, metric: int, requests: list[int]) -> None: ...
