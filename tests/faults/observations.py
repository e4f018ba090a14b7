"""What a fault run saw from outside. The checks read this, and nothing else."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from math import inf
from typing import NamedTuple


class Step(StrEnum):
    """The periods of the scenario that checks look for."""

    HUNG_IN_SHADOW = "hung in shadow"
    EDITED = "edited during a run"
    ALONE = "restarted with all else down"
    DRILL = "rolled back with no controller and no database"
    OUT = "rolled back, and not retried"
    HUNG_IN_CANARY = "hung in canary"
    VETOED = "vetoed, and pushed"
    DEAD_UNWATCHED = "dead with no controller"
    NO_OUTCOMES = "reports no outcomes"
    PROMOTED = "promoted"
    DEAD_IN_BAKE = "dead just after its promotion"
    GONE = "gone while an earlier version runs"
    DEAD_ALONE = "dead with no other version"


class Untried(Exception):
    """The run never came to what a check needs."""


@dataclass
class Period:
    """A time for which something was wrong, or a step of the scenario lasted."""

    what: str
    target: str
    began: float
    ended: float = inf

    def overlaps(self, began, ended, grace=0):
        return began <= self.ended + grace and ended >= self.began

    def contains(self, moment):
        return self.began <= moment <= self.ended


class Conversation(NamedTuple):
    user: str
    holder: str
    began: float
    last_id: str = ""


class Answer(NamedTuple):
    router: str
    user: str
    began: float
    ended: float
    model: str | None
    """As the body says. None if the request failed."""
    mirrored: bool = False
    failure: str = ""
    continues: Conversation | None = None
    large: bool = False


class ModelCall(NamedTuple):
    time: float
    model: str
    user: str
    mirrored: bool = False
    first: bool = True
    """False if the router came here after another model had refused the request."""
    acts: bool = False
    stores: bool = False


class StatusSample(NamedTuple):
    """The parts of a status that checks read."""

    asked: float
    answered: float
    phase: str
    message: str
    revision: str
    run: int
    run_id: str | None = None
    """None between runs, and once a rollback is waiting."""
    stage: int | None = None
    duration: float = 0
    hypothesis: str | None = None
    won: bool = False
    paused: bool = False
    vetoed: bool = False
    warnings: tuple = ()
    ready: bool = False
    ready_message: str = ""
    outage: str | None = None
    journal: tuple = ()
    results: tuple = ()


class RoutingChange(NamedTuple):
    """Traffic was told to move at some moment between these two."""

    after: float
    before: float


class Count(NamedTuple):
    """The database's, beside the models' or the application's own."""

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


@dataclass
class Observations:
    periods: list[Period] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    samples: list[StatusSample] = field(default_factory=list)
    request_counts: list[Count] = field(default_factory=list)
    outcome_counts: list[Count] = field(default_factory=list)
    history: list = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """The id of each that the webhook got."""
    stale_commands: list[str] = field(default_factory=list)
    """Their ids."""
    health_with_no_routing: int | None = None
    screens: dict[str, str] = field(default_factory=dict)
    """The text of each, while no client was answered."""
    texts: dict[str, set[str]] = field(default_factory=partial(defaultdict, set))
    """By place, all that Rampgate kept, showed or sent there."""
    credentials: list[str] = field(default_factory=list)
    """Rampgate's own."""

    def period(self, what):
        for period in self.periods:
            if period.what == what:
                return period
        raise Untried(what)

    def answers_in(self, period):
        return [answer for answer in self.answers if period.contains(answer.began)]

    def samples_in(self, period):
        if samples := [sample for sample in self.samples if period.contains(sample.asked)]:
            return samples
        raise Untried(f"a status while {period.target} was {period.what}")

    def sample_before(self, period):
        return [sample for sample in self.samples if sample.answered < period.began][-1]

    def routing_changes(self):
        pairs = zip(self.samples, self.samples[1:], strict=False)
        return [RoutingChange(a.asked, b.answered) for a, b in pairs if a.revision != b.revision]
