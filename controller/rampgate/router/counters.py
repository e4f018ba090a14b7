"""What a worker counts, and tells its supervisor."""

from copy import copy
from operator import add
from typing import Literal, get_args

from msgspec import Struct, field

from rampgate.evidence.client_counts import CountsByVersion

Role = Literal["stable", "candidate", "shadow", "stable-shadow", "preview", "unmatched"]
ROLES: tuple[Role, ...] = get_args(Role)
RESULTS = ("failed", "abandoned", "2xx", "3xx", "4xx", "5xx", "5xx", "5xx", "5xx", "5xx")
"""After the first two, by the status's first digit. HTTP reads one above 599 as a 5xx."""
FAILED, ABANDONED = 0, 1
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class CallCounters(Struct):
    """The calls of one role."""

    results: list[int] = field(default_factory=lambda: [0] * len(RESULTS))
    durations: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0

    def add(self, other: "CallCounters") -> None:
        self.results = list(map(add, self.results, other.results))
        self.durations = list(map(add, self.durations, other.durations))
        self.seconds += other.seconds


class WorkerCounters(Struct):
    calls: dict[Role, CallCounters] = field(
        default_factory=lambda: {role: CallCounters() for role in ROLES}
    )
    refused: int = 0
    anonymous: int = 0
    shed: int = 0
    lost: int = 0
    failed_deliveries: int = 0
    trips: int = 0
    diverted: int = 0
    dropped_log_lines: int = 0
    clients: CountsByVersion = {}
    """Since the last batch, which takes them. The supervisor has no use for them."""

    def take_clients(self) -> CountsByVersion:
        """Targets hold on to their counts, so each is set back where it is."""
        taken = {key: copy(counts) for key, counts in self.clients.items() if counts.total}
        for counts in self.clients.values():
            counts.answered = counts.failed = counts.turned_away = counts.diverted = 0
        return taken

    relayed: int = 0
    failed_relays: int = 0

    def add(self, other: "WorkerCounters") -> None:
        for role, calls in other.calls.items():
            self.calls[role].add(calls)
        self.refused += other.refused
        self.anonymous += other.anonymous
        self.shed += other.shed
        self.lost += other.lost
        self.failed_deliveries += other.failed_deliveries
        self.trips += other.trips
        self.diverted += other.diverted
        self.dropped_log_lines += other.dropped_log_lines
        self.relayed += other.relayed
        self.failed_relays += other.failed_relays


class WorkerStats(Struct):
    counters: WorkerCounters = field(default_factory=WorkerCounters)
    ready: bool = False
    connections: int = 0
    calls: int = 0
    backlog: int = 0
    """Bytes of evidence that wait for the controller."""
    delivered_at: float = 0.0
    """When the controller last acknowledged a batch."""
    tripped: int = 0
    """The workers that have tripped."""
    scoring_delay: float = 0.0

    def add(self, other: "WorkerStats") -> None:
        self.counters.add(other.counters)
        self.connections += other.connections
        self.calls += other.calls
        self.backlog += other.backlog
        self.tripped += other.tripped
        self.scoring_delay = max(self.scoring_delay, other.scoring_delay)
        self.delivered_at = max(self.delivered_at, other.delivered_at)
