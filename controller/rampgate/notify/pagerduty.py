"""PagerDuty's Events API v2. A run is one incident: an alert opens it, and progress closes it.

An outage is another, which only its own end closes.
"""

import json
from typing import Any

from rampgate.notify.notification import Notification, Post, secret_of
from rampgate.spec.config import PagerDutyConfig
from rampgate.spec.reasons import Reason

SUMMARY_LENGTH = 1024
_SEVERITIES = {
    Reason.UNAVAILABLE: "critical",
    Reason.CLIENTS_FAILING: "critical",
    Reason.LONG_HOLD: "warning",
    Reason.MANUAL_ROLLBACK: "warning",
    Reason.SERVING_DELETED: "warning",
    Reason.SERVING_EDITED: "warning",
}
"""Any other is an error. A warning is of something that a person has done, or knows of."""


def post(settings: PagerDutyConfig, notification: Notification, now: float) -> Post | None:
    """None for what neither opens nor closes an incident. A person closes a rollback's."""
    entry = notification.entry
    moves_on = entry.kind == "transition" and entry.reason != Reason.RUN_STARTED
    if entry.alert:
        event = _trigger(notification)
    elif entry.reason == Reason.RECOVERED or (moves_on and entry.phase != "RolledBack"):
        event = {"event_action": "resolve"}
    else:
        return None
    event |= {"routing_key": secret_of(settings.routing_key), "dedup_key": notification.incident}
    return Post(settings.url, json.dumps(event).encode())


def _trigger(notification: Notification) -> dict[str, Any]:
    entry = notification.entry
    details = {
        "message": notification.text,
        "run": entry.run,
        "serving": notification.serving,
        "candidate": notification.candidate,
        "metrics": notification.numbers,
        "to stop it": notification.remedy,
    }
    summary = " ".join(f"{notification.subject}: {notification.text}".split())
    return {
        "event_action": "trigger",
        "client": "Rampgate",
        "links": [{"href": notification.link, "text": "Dashboard"}] if notification.link else [],
        "payload": {
            "summary": summary.encode()[:SUMMARY_LENGTH].decode(errors="ignore"),
            "source": notification.subject,
            "severity": _SEVERITIES.get(entry.reason, "error"),
            "timestamp": notification.time,
            "component": notification.rollout,
            "group": notification.namespace,
            "class": entry.reason,
            "custom_details": {name: value for name, value in details.items() if value},
        },
    }
