"""What the outbox holds, and what a notifier makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rampgate.messages import bake_status, tables
from rampgate.spec.base import digest
from rampgate.spec.config import KeySource
from rampgate.spec.reasons import OUTAGE_REASONS, Reason
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, Record
from rampgate.spec.status import BakeStatus, MetricStatus, Status


class Notification(Record):
    """A line of the history, with what a reader elsewhere needs to make sense of it."""

    namespace: str
    rollout: str
    entry: HistoryEntry
    incident: str
    """The same for all notifications of one run, or of outages, and for no others."""
    serving: str | None = None
    candidate: str | None = None
    plan_hash: str | None = None
    metrics: tuple[MetricStatus, ...] = ()
    bake: BakeStatus | None = None
    link: str | None = None

    @property
    def subject(self) -> str:
        return f"{self.namespace}/{self.rollout}"

    @property
    def time(self) -> str:
        return datetime.fromtimestamp(self.entry.time, UTC).isoformat(timespec="milliseconds")

    @property
    def text(self) -> str:
        return tables.visible(self.entry.message)

    @property
    def bake_note(self) -> str | None:
        if not self.bake or self.bake.alert:
            return None
        left = bake_status.time_left(self.bake, self.entry.time)
        return left and f"It bakes for about {left} more, while the errors guardrails go on acting."

    @property
    def numbers(self) -> dict[str, str]:
        """A line for each metric that has a value."""
        return {
            m.name: _line(m) for m in self.metrics if m.candidate.value is not None or m.interval
        }

    @property
    def remedy(self) -> str | None:
        """How to stop it, where there is still something to stop."""
        reason = self.entry.reason
        is_of_run = reason != Reason.SCALING_UP and reason not in OUTAGE_REASONS
        holding = self.entry.phase == "Holding" and is_of_run
        if holding or reason == Reason.BAKE_BREACHED:
            return f"kubectl rampgate rollback {self.rollout} -n {self.namespace}"
        return None


@dataclass(frozen=True, slots=True, repr=False)
class Post:
    """One attempt. Any part of it may be a secret."""

    url: str
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})


class Unsendable(Exception):
    """The notifier's settings must be mended first. The text holds no secret."""


def secret_of(source: KeySource) -> str:
    secret = source.read()
    if not secret:
        raise Unsendable(f"there is no secret in {source.chosen}")
    return secret


def notification_of(
    key: Key, status: Status, entry: HistoryEntry, dashboard: str | None
) -> Notification:
    """The status may have moved on since the entry, and then its numbers are not the entry's."""
    journal = status.state.journal if status.state else ()
    moved_on = any(later.kind == "transition" and later.id > entry.id for later in journal)
    same_run = entry.run == status.run
    # They were measured before the promotion, and would deny what has happened since.
    stale_metrics = moved_on or _follows_bake(entry, journal)
    of_outage = entry.reason in OUTAGE_REASONS
    rollout_id = digest([status.state and status.state.key, str(key)])
    return Notification(
        namespace=key.namespace,
        rollout=key.name,
        entry=entry,
        incident=f"rampgate-{rollout_id}-{'outage' if of_outage else entry.run}",
        serving=None if moved_on else status.serving,
        candidate=status.candidate if same_run else None,
        plan_hash=status.plan_hash if same_run else None,
        metrics=() if stale_metrics or of_outage else status.metrics,
        bake=None if moved_on or of_outage else status.bake,
        link=dashboard and f"{dashboard}/rollouts/{key}",
    )


def _follows_bake(entry: HistoryEntry, journal: Sequence[HistoryEntry]) -> bool:
    """Whether it is a bake's alert, or comes after one in the same run."""
    return any(
        e.reason in bake_status.ALERTS and e.run == entry.run and e.id <= entry.id for e in journal
    )


def _line(metric: MetricStatus) -> str:
    values = [
        f"{name} {tables.value(metric, arm)}"
        for name, arm in (("stable", metric.control), ("candidate", metric.candidate))
        if arm.value is not None
    ]
    facts = {
        "difference ": tables.difference(metric),
        "interval ": tables.interval(metric),
        "": tables.aim(metric),
    }
    values += [word + text for word, text in facts.items() if text != tables.NOTHING]
    if metric.candidate.units:
        values.append(tables.units(metric.candidate))
    return ". ".join([f"{metric.verdict}: {', '.join(values)}", *tables.endings(metric)])
