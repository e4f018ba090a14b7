"""Slack's incoming webhooks. Whatever a user wrote goes in plain_text, where no markup acts."""

import html
import json
from typing import Any

from rampgate.notify.notification import JSON, LONG_HOLD, Notification, Post, secret_of
from rampgate.spec.config import SlackConfig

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


def post(settings: SlackConfig, message: Notification, now: float) -> Post:
    entry = message.entry
    phase = "🟠 Still holding" if entry.reason == LONG_HOLD else _TITLES.get(entry.phase, "")
    title = f"{phase}: {message.subject}"
    numbers = "\n".join(f"• {name} is {line}" for name, line in message.numbers.items())
    remedy = message.remedy and f"To stop it: {message.remedy}"
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(title, HEADER_LENGTH)}]
    blocks += [
        {"type": "section", "text": _plain(text, SECTION_LENGTH)}
        for text in filter(None, (message.text, numbers, remedy))
    ]
    blocks.append({"type": "context", "elements": _footer(message)})
    body = {
        "text": _escaped(f"{title}. {message.text}", SECTION_LENGTH),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": blocks,
    }
    return Post(secret_of(settings.url), json.dumps(body).encode(), JSON)


def _footer(message: Notification) -> list[dict[str, Any]]:
    facts = [f"Run {message.entry.run}", message.serving and f"{message.serving} serves"]
    footer = [_plain(" · ".join(filter(None, facts)), SECTION_LENGTH)]
    if message.link:
        link = f"<{_escaped(message.link, SECTION_LENGTH)}|Open the dashboard>"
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
