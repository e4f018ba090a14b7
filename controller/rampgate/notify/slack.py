"""Slack's incoming webhooks. Whatever a user wrote goes in plain_text, where no markup acts."""

import html
import json
from typing import Any

from rampgate.notify.notification import Notification, Post, secret_of
from rampgate.spec.config import SlackConfig
from rampgate.spec.reasons import Reason

SECTION_LENGTH = 3000
HEADER_LENGTH = 150

_TITLES = {
    "Idle": "⚪ Idle",
    "Progressing": "🔵 Progressing",
    "Holding": "🟡 Holding",
    "Promoted": "🟢 Promoted",
    "RolledBack": "🔴 Rolled back",
    "Stopped": "⚫ Stopped",
}
_TITLES_BY_REASON = {
    Reason.LONG_HOLD: "🟠 Still holding",
    Reason.BAKE_BREACHED: "🔴 Failing after its promotion",
    Reason.SHARED_OUTAGE: "🔴 Both versions are failing",
    Reason.UNAVAILABLE: "🔴 Clients are not being answered",
    Reason.CLIENTS_FAILING: "🔴 Clients' requests are failing",
    Reason.FAILED_OVER: "🟠 Failed over",
    Reason.RECOVERED: "🟢 The outage is over",
    Reason.SERVING_EDITED: "🟠 Untested pods are serving",
}


def post(settings: SlackConfig, notification: Notification, now: float) -> Post:
    entry = notification.entry
    phase = _TITLES_BY_REASON.get(entry.reason) or _TITLES.get(entry.phase, "")
    title = f"{phase}: {notification.subject}"
    numbers = "\n".join(f"• {name} is {line}" for name, line in notification.numbers.items())
    remedy = notification.remedy and f"To stop it: {notification.remedy}"
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(title, HEADER_LENGTH)}]
    blocks += [
        {"type": "section", "text": _plain(text, SECTION_LENGTH)}
        for text in filter(None, (notification.text, notification.bake_note, numbers, remedy))
    ]
    blocks.append({"type": "context", "elements": _footer(notification)})
    body = {
        "text": _escaped(f"{title}. {notification.text}", SECTION_LENGTH),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": blocks,
    }
    return Post(secret_of(settings.url), json.dumps(body).encode())


def _footer(notification: Notification) -> list[dict[str, Any]]:
    serving = f" · {notification.serving} serves" if notification.serving else ""
    footer = [_plain(f"Run {notification.entry.run}{serving}", SECTION_LENGTH)]
    if notification.link:
        link = f"<{_escaped(notification.link, SECTION_LENGTH)}|Open the dashboard>"
        footer.append({"type": "mrkdwn", "text": link, "verbatim": True})
    return footer


def _plain(text: str, length: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, length), "emoji": False}


def _escaped(text: str, length: int) -> str:
    escaped = html.escape(text, quote=False)
    if len(escaped) <= length:
        return escaped
    cut = escaped[: length - 1]
    halved = cut.rfind("&") > cut.rfind(";")
    return (cut[: cut.rfind("&")] if halved else cut) + "…"
