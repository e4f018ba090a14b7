"""PagerDuty's Events API v2. A run is one incident: an alert opens it, and progress closes it."""

import json
from typing import Any

from rampgate.notify.notification import JSON, LONG_HOLD, Notification, Post, secret_of
from rampgate.spec.config import PagerDutyConfig

SUMMARY_LENGTH = 1024
_KNOWN_TO_SOMEONE = (LONG_HOLD, "ManualRollback")


def post(settings: PagerDutyConfig, message: Notification, now: float) -> Post | None:
    """None for what neither opens nor closes an incident. A person closes a rollback's."""
    entry = message.entry
    if entry.alert:
        event = _trigger(message)
    elif (
        entry.kind == "transition" and entry.phase != "RolledBack" and entry.reason != "RunStarted"
    ):
        event = {"event_action": "resolve"}
    else:
        return None
    event |= {"routing_key": secret_of(settings.routing_key), "dedup_key": message.incident}
    return Post(settings.url, json.dumps(event).encode(), JSON)


def _trigger(message: Notification) -> dict[str, Any]:
    entry = message.entry
    details = {
        "message": message.text,
        "run": entry.run,
        "serving": message.serving,
        "candidate": message.candidate,
        "metrics": message.numbers,
        "to stop it": message.remedy,
    }
    summary = " ".join(f"{message.subject}: {message.text}".split())
    return {
        "event_action": "trigger",
        "client": "Rampgate",
        "links": [{"href": message.link, "text": "Dashboard"}] if message.link else [],
        "payload": {
            "summary": summary.encode()[:SUMMARY_LENGTH].decode(errors="ignore"),
            "source": message.subject,
            "severity": "warning" if entry.reason in _KNOWN_TO_SOMEONE else "error",
            "timestamp": message.time,
            "component": message.rollout,
            "group": message.namespace,
            "class": entry.reason,
            "custom_details": {name: value for name, value in details.items() if value},
        },
    }
