"""Chooses who is told of a decision, and empties the outbox. No look ever waits for either."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import httpx

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.notify.delivery import DeliveryAttempt, Result, attempt
from rampgate.notify.notification import LONG_HOLD, Notification, notification_of
from rampgate.spec.config import NotifierConfig
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.outbox import Delivery, Notice
from rampgate.store.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5

LONGEST_PAUSE = 300.0

_ON_A_PERSON = ("AwaitingApproval", "Paused", "Vetoed")


class NotifyExtension(Extension):
    def __init__(
        self,
        notifiers: Mapping[str, NotifierConfig],
        store: Store,
        dashboard: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._notifiers, self._store = notifiers, store
        self._dashboard, self._clock = dashboard, clock
        self._holds = HoldTimer()
        self._overdue: dict[tuple[Key, str], Notice] = {}
        """Alerts of long holds that are on their way to the outbox."""
        self._alerted: dict[tuple[Key, str], str] = {}
        self._quiet_until: dict[str, float] = {}
        self._more = asyncio.Event()
        self.attempts: Counter[tuple[str, Result]] = Counter(
            {(config.kind, "failed"): 0 for config in notifiers.values()}
            | {(config.kind, "refused"): 0 for config in notifiers.values()}
        )
        """By kind of notifier and result. Failures start at 0, so that a rate shows the first."""

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        """Another team's notifier is refused as an unknown one is, so its name is not told."""
        allowed = self._allowed(key)
        for index, name in enumerate(rollout.notify or ()):
            if name not in allowed:
                choice = f"choose from {', '.join(allowed)}, or " if allowed else ""
                return (
                    f"spec.notify[{index}]: the configuration has no notifier {name} for namespace "
                    f"{key.namespace}; {choice}add it under notifiers in --config"
                )
        return None

    def notices(self, snapshot: Snapshot, status: Status, entry: HistoryEntry) -> Sequence[Notice]:
        awaited = entry.kind == "hold" and entry.reason in _ON_A_PERSON
        if not (entry.kind == "transition" or entry.alert or awaited):
            return ()
        return [
            self._notice(name, snapshot.key, status, entry)
            for name, config in self._chosen(snapshot).items()
            if entry.alert or config.send == "all"
        ]

    def observe(self, snapshot: Snapshot, status: Status) -> None:
        key, now = snapshot.key, self._clock()
        if not (held := self._holds.seconds(key, status, now)) or not (began := hold_entry(status)):
            return
        id = f"{began.id}-long"
        for name, config in self._chosen(snapshot).items():
            if 0 < config.long_hold <= held and self._alerted.get((key, name)) != id:
                text = f"Held for {roughly(held)}. {status.message}"
                entry = HistoryEntry(
                    id=id, time=now, run=status.run, kind="hold", phase="Holding",
                    reason=LONG_HOLD, message=text, alert=True,
                )  # fmt: skip
                self._overdue[key, name] = self._notice(name, key, status, entry)
                self._alerted[key, name] = id

    async def work(self, context: ExtensionContext) -> None:
        if not self._notifiers:
            return
        # The outbox hands out one message for each rollout and notifier, which bounds the calls.
        limits = httpx.Limits(max_connections=None)
        client = httpx.AsyncClient(timeout=None, limits=limits)
        async with client, asyncio.TaskGroup() as sending:
            while True:
                self._more.clear()
                with contextlib.suppress(StoreUnavailable):
                    await self._post_overdue()
                    for due in await asyncio.to_thread(self._store.outbox.due, self._clock()):
                        sending.create_task(self._deliver(client, due))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._more.wait()

    def _allowed(self, key: Key) -> dict[str, NotifierConfig]:
        return {name: c for name, c in self._notifiers.items() if c.serves(key.namespace)}

    def _chosen(self, snapshot: Snapshot) -> dict[str, NotifierConfig]:
        """A run outlives a mistake in its spec, and someone must still hear of its rollback: the
        default notifiers stand in for a choice that cannot be honoured."""
        allowed, wanted = self._allowed(snapshot.key), snapshot.rollout and snapshot.rollout.notify
        honoured = wanted is not None and allowed.keys() >= set(wanted)
        return {
            name: config
            for name, config in allowed.items()
            if name in (wanted or ()) or (config.default and not honoured)
        }

    def _notice(self, name: str, key: Key, status: Status, entry: HistoryEntry) -> Notice:
        return Notice(entry.id, name, notification_of(key, status, entry, self._dashboard).dump())

    async def _post_overdue(self) -> None:
        for place, notice in list(self._overdue.items()):
            await asyncio.to_thread(self._store.history.record, place[0], [], [notice])
            if self._overdue[place] is notice:
                del self._overdue[place]

    async def _deliver(self, client: httpx.AsyncClient, due: Delivery) -> None:
        """If the database is away afterwards, the claim lapses and the message goes again."""
        outbox = self._store.outbox
        with contextlib.suppress(StoreUnavailable):
            try:
                outcome = await self._attempt(client, due)
            except asyncio.CancelledError:
                with contextlib.suppress(StoreUnavailable):
                    await asyncio.to_thread(outbox.retry, due.id, 0.0, "the controller stopped")
                raise
            if outcome.result == "failed":
                pause = max(min(2.0 ** min(due.attempts, 16), LONGEST_PAUSE), outcome.wait)
                await asyncio.to_thread(outbox.retry, due.id, self._clock() + pause, outcome.cause)
            else:
                await asyncio.to_thread(outbox.done, due.id)
                self._more.set()

    async def _attempt(self, client: httpx.AsyncClient, due: Delivery) -> DeliveryAttempt:
        name, now = due.notifier, self._clock()
        if (config := self._allowed(due.key).get(name)) is None:
            # Another replica may already have a newer configuration.
            return DeliveryAttempt("failed", "it is not in the configuration", LONGEST_PAUSE)
        if (quiet := self._quiet_until.get(name, 0.0) - now) > 0:
            return DeliveryAttempt("failed", "it asked for a pause", quiet)
        outcome = await attempt(client, config, Notification.model_validate(due.payload), now)
        self.attempts[config.kind, outcome.result] += 1
        if outcome.wait:
            self._quiet_until[name] = self._clock() + outcome.wait
        facts = {"rollout": str(due.key), "notifier": name}
        if outcome.result == "failed":
            log.warning("A notification will be sent again: %s", outcome.cause, extra=facts)
        elif outcome.result == "refused":
            log.error("A notification was refused for good: %s", outcome.cause, extra=facts)
        return outcome


# How long each rollout has been holding.

_RELEASES = ("Resume", "LiftVeto")


def hold_entry(status: Status) -> HistoryEntry | None:
    """The line of the history with which the present hold, or the stage's first, began."""
    first = None
    if status.phase == "Holding" and status.state:
        for entry in reversed(status.state.journal):
            if entry.phase != "Holding" or entry.reason in _RELEASES:
                break
            first = entry
            if entry.kind == "transition":
                break
    return first


class HoldTimer:
    """The history outlives a restart, but has no line for a hold that ends by itself. So the time
    at which a run was last seen to progress is remembered too."""

    def __init__(self) -> None:
        self._free_at: dict[Key, float] = {}

    def seconds(self, key: Key, status: Status, now: float) -> float:
        """0 if it is not holding. To be called at each look."""
        if (entry := hold_entry(status)) is not None:
            return max(now - max(entry.time, self._free_at.get(key, 0.0)), 0.0)
        if status.phase == "Progressing":
            self._free_at[key] = now
        else:
            self._free_at.pop(key, None)
        return 0.0
