"""One attempt to deliver one notification, and what came of it."""

import asyncio
import contextlib
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple

import httpx

from rampgate.notify import pagerduty, slack, webhook
from rampgate.notify.notification import Notification, Post, Unsendable
from rampgate.spec.config import NotifierConfig

LONGEST_RETRY_AFTER = 3600.0

NOTIFIERS: dict[str, Callable[[Any, Notification, float], Post | None]] = {
    "slack": slack.post,
    "pagerDuty": pagerduty.post,
    "webhook": webhook.post,
}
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


async def deliver(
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
