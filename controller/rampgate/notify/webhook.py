"""A CloudEvent in structured mode, signed as Standard Webhooks describes."""

import base64
import hmac
import json

from rampgate.notify.notification import Notification, Post, Unsendable, secret_of
from rampgate.spec.config import WebhookConfig

_PREFIX = "whsec_"


def post(settings: WebhookConfig, notification: Notification, now: float) -> Post:
    """The id is the same at each attempt. The timestamp, and so the signature, is new."""
    entry = notification.entry
    data = notification.dump()
    event = {
        "specversion": "1.0",
        "id": entry.id,
        "source": f"/rampgate/rollouts/{notification.subject}",
        "type": f"dev.rampgate.rollout.{entry.phase.lower()}",
        "subject": f"runs/{entry.run}",
        "time": notification.time,
        "datacontenttype": "application/json",
        "data": data.pop("entry") | data,
    }
    body = json.dumps(event).encode()
    timestamp = str(int(now))
    signed = hmac.digest(_key(settings), f"{entry.id}.{timestamp}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/cloudevents+json; charset=utf-8",
        "webhook-id": entry.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signed).decode()}",
    }
    return Post(settings.url, body, headers)


def _key(settings: WebhookConfig) -> bytes:
    secret = secret_of(settings.secret)
    if not secret.startswith(_PREFIX):
        return secret.encode()
    try:
        key = base64.b64decode(secret.removeprefix(_PREFIX) + "==")
    except ValueError:
        key = b""
    if not key:
        raise Unsendable(f"the secret in {settings.secret.chosen} is no base64 after {_PREFIX}")
    return key
