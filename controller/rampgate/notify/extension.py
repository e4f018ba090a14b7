"""Chooses who is told of a decision, and empties the outbox. No look ever waits for either."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple

import httpx

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.egress import proxy_for
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.notify import pagerduty, slack, webhook
from rampgate.notify.notification import Notification, Post, Unsendable, notification_of
from rampgate.spec.config import NotifierConfig
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.outbox import Delivery, Notice
from rampgate.store.store import Store

log = logging.getLogger(__name__)

NOTIFIERS: dict[str, Callable[[Any, Notification, float], Post | None]] = {
    "slack": slack.post,
    "pagerDuty": pagerduty.post,
    "webhook": webhook.post,
}
"""By the field of the configuration that chooses each. None means that nothing is sent."""

POLL_SECONDS = 0.5
LONGEST_PAUSE = 300.0
LONGEST_RETRY_AFTER = 3600.0
_BAD_MESSAGE = (400, 413, 422)
"""Sending these again cannot help, and would keep every later message waiting. A 401, 403 or 404
is tried again: it ends when someone mends the secret."""

DeliveryResult = Literal["delivered", "skipped", "failed", "refused"]


class DeliveryAttempt(NamedTuple):
    result: DeliveryResult
    """Only `failed` is tried again."""
    cause: str = ""
    """Never a library's or the receiver's own words, which may quote the URL or the key."""
    wait: float = 0.0
    """The seconds for which the receiver asked to be left alone."""


class NotifyExtension(Extension):
    def __init__(
        self,
        notifiers: Mapping[str, NotifierConfig],
        store: Store,
        dashboard: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._notifiers = notifiers
        self._store = store
        self._dashboard = dashboard
        self._clock = clock
        self._progressing_at: dict[Key, float] = {}
        """The history outlives a restart, but has no line for a hold that ends by itself."""
        self._overdue: dict[tuple[Key, str], Notice] = {}
        """Alerts of long holds that are on their way to the outbox."""
        self._alerted: dict[tuple[Key, str], str] = {}
        self._quiet_until: dict[str, float] = {}
        self._more = asyncio.Event()
        self.attempts: Counter[tuple[str, DeliveryResult]] = Counter()
        """By kind of notifier and result. Failures start at 0, so that a rate shows the first."""
        for config in notifiers.values():
            self.attempts[config.kind, "failed"] = self.attempts[config.kind, "refused"] = 0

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
        awaited = entry.kind == "hold" and entry.reason.urgency == Urgency.PERSON
        is_urgent = entry.alert or entry.reason == Reason.RECOVERED
        if not (entry.kind == "transition" or is_urgent or awaited):
            return ()
        return [
            self._notice(name, snapshot.key, status, entry)
            for name, config in self._chosen(snapshot).items()
            if is_urgent or config.send == "all"
        ]

    def observe(self, snapshot: Snapshot, status: Status) -> None:
        key = snapshot.key
        now = self._clock()
        began = hold_entry(status)
        if began is None:
            self._progressing_at.pop(key, None)
            if status.phase == "Progressing":
                self._progressing_at[key] = now
            return
        held = now - max(began.time, self._progressing_at.get(key, 0.0))
        id = f"{began.id}-long"
        for name, config in self._chosen(snapshot).items():
            if 0 < config.long_hold <= held and self._alerted.get((key, name)) != id:
                text = f"Held for {roughly(held)}. {status.message}"
                entry = HistoryEntry(
                    id=id, time=now, run=status.run, kind="hold", phase="Holding",
                    reason=Reason.LONG_HOLD, message=text, alert=True,
                )  # fmt: skip
                self._overdue[key, name] = self._notice(name, key, status, entry)
                self._alerted[key, name] = id

    async def work(self, context: ExtensionContext) -> None:
        if not self._notifiers:
            return
        client = httpx.AsyncClient(transport=_EgressTransport(), timeout=None)
        async with client, asyncio.TaskGroup() as sending:
            while True:
                self._more.clear()
                with contextlib.suppress(StoreUnavailable):
                    await self._enqueue_overdue()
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
        allowed = self._allowed(snapshot.key)
        wanted = snapshot.rollout.notify if snapshot.rollout else None
        honoured = wanted is not None and allowed.keys() >= set(wanted)
        return {
            name: config
            for name, config in allowed.items()
            if name in (wanted or ()) or (config.default and not honoured)
        }

    def _notice(self, name: str, key: Key, status: Status, entry: HistoryEntry) -> Notice:
        return Notice(entry.id, name, notification_of(key, status, entry, self._dashboard).dump())

    async def _enqueue_overdue(self) -> None:
        for (key, name), notice in list(self._overdue.items()):
            await asyncio.to_thread(self._store.history.record, key, [], [notice])
            if self._overdue[key, name] is notice:
                del self._overdue[key, name]

    async def _deliver(self, client: httpx.AsyncClient, due: Delivery) -> None:
        """If the database is away afterwards, the claim lapses and the message goes again."""
        outbox = self._store.outbox
        with contextlib.suppress(StoreUnavailable):
            try:
                attempt = await self._attempt(client, due)
            except asyncio.CancelledError:
                with contextlib.suppress(StoreUnavailable):
                    await asyncio.to_thread(outbox.retry, due.id, 0.0, "the controller stopped")
                raise
            if attempt.result == "failed":
                pause = max(min(2.0 ** min(due.attempts, 16), LONGEST_PAUSE), attempt.wait)
                await asyncio.to_thread(outbox.retry, due.id, self._clock() + pause, attempt.cause)
            else:
                await asyncio.to_thread(outbox.done, due.id)
                self._more.set()

    async def _attempt(self, client: httpx.AsyncClient, due: Delivery) -> DeliveryAttempt:
        name = due.notifier
        now = self._clock()
        config = self._allowed(due.key).get(name)
        if config is None:
            # Another replica may already have a newer configuration.
            return DeliveryAttempt("failed", "it is not in the configuration", LONGEST_PAUSE)
        quiet = self._quiet_until.get(name, 0.0) - now
        if quiet > 0:
            return DeliveryAttempt("failed", "it asked for a pause", quiet)
        attempt = await _post(client, config, Notification.model_validate(due.payload), now)
        self.attempts[config.kind, attempt.result] += 1
        if attempt.wait:
            self._quiet_until[name] = self._clock() + attempt.wait
        facts = {"rollout": str(due.key), "notifier": name}
        if attempt.result == "failed":
            log.warning("A notification will be sent again: %s", attempt.cause, extra=facts)
        elif attempt.result == "refused":
            log.error("A notification was refused for good: %s", attempt.cause, extra=facts)
        return attempt


def hold_entry(status: Status) -> HistoryEntry | None:
    """The line of the history with which the present hold, or the stage's first, began."""
    first = None
    if status.phase == "Holding" and status.state:
        for entry in reversed(status.state.journal):
            if entry.phase != "Holding" or entry.reason in (Reason.RESUME, Reason.LIFT_VETO):
                break
            first = entry
            if entry.kind == "transition":
                break
    return first


class _EgressTransport(httpx.AsyncBaseTransport):
    """Picks the proxy for each request, since a URL that is a secret is read for each."""

    def __init__(self) -> None:
        self._by_proxy: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        proxy = proxy_for(str(request.url))
        if proxy not in self._by_proxy:
            # The outbox hands out one message for each rollout and notifier, which bounds calls.
            limits = httpx.Limits(max_connections=None)
            self._by_proxy[proxy] = httpx.AsyncHTTPTransport(proxy=proxy, limits=limits)
        return await self._by_proxy[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._by_proxy.values():
            await transport.aclose()


async def _post(
    client: httpx.AsyncClient, config: NotifierConfig, notification: Notification, now: float
) -> DeliveryAttempt:
    try:
        post = NOTIFIERS[config.kind](config.chosen, notification, now)
        if post is None:
            return DeliveryAttempt("skipped")
        async with (
            asyncio.timeout(config.timeout),
            client.stream("POST", post.url, content=post.body, headers=post.headers) as answer,
        ):
            return _attempt_from(answer, now)
    except Unsendable as error:
        return DeliveryAttempt("failed", str(error))
    except TimeoutError:
        return DeliveryAttempt("failed", f"no answer in {config.timeout:g} s")
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
        return DeliveryAttempt("failed", "its URL is no http or https address")
    except Exception as error:  # Whatever it is, its text and its traceback may hold a secret.
        return DeliveryAttempt("failed", type(error).__name__)


def _attempt_from(answer: httpx.Response, now: float) -> DeliveryAttempt:
    if answer.is_success:
        return DeliveryAttempt("delivered")
    cause = f"HTTP {answer.status_code}"
    if answer.status_code in _BAD_MESSAGE:
        return DeliveryAttempt("refused", cause)
    wait = _retry_after(answer.headers.get("retry-after", ""), now)
    return DeliveryAttempt("failed", cause, min(wait, LONGEST_RETRY_AFTER))


def _retry_after(value: str, now: float) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        until = now + int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp()
        return max(until - now, 0.0)
    return 0.0
