"""Events about a rollout, as `kubectl describe` shows them."""

import asyncio
import logging

from rampgate.errors import Unreachable
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, ApiCall, ApiRefused, Kind, Object, key_of
from rampgate.kube.leader_election import microtime
from rampgate.spec.base import GROUP, digest
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key

log = logging.getLogger(__name__)
EVENTS = Kind("events.k8s.io/v1", "Event", "events")
_LONGEST_NOTE = 1024
_MOST_WAITING = 5000


class EventRecorder:
    """Sent in the background, in order. They are a courtesy: the history is the record."""

    def __init__(self, api: AsyncKubeClient) -> None:
        self._api = api
        self._waiting: dict[str, ApiCall] = {}
        self._sent: dict[str, None] = {}
        self._wanted = asyncio.Event()

    def add(self, rollout: Object, event_id: str, reason: Reason, note: str, warning: bool) -> None:
        """Each id is told once for a rollout."""
        key, uid = key_of(rollout), rollout["metadata"]["uid"]
        name = f"{key.name[:200].rstrip('.-')}.{digest([uid, event_id])}"
        if name in self._sent or len(self._waiting) >= _MOST_WAITING:
            return
        about = {"apiVersion": ROLLOUTS.api_version, "kind": ROLLOUTS.name, "uid": uid}
        body = EVENTS.new(
            Key(key.namespace, name),
            eventTime=microtime(),
            type="Warning" if warning else "Normal",
            reason=reason.value,
            action="Decide",
            note=note.encode(errors="replace")[:_LONGEST_NOTE].decode(errors="ignore"),
            regarding=about | key._asdict(),
            reportingController=f"{GROUP}/controller",
            reportingInstance="rampgate",
        )
        self._waiting[name] = EVENTS.create(body)
        self._wanted.set()

    async def send(self) -> None:
        """Runs until it is cancelled."""
        while await self._wanted.wait():
            self._wanted.clear()
            while self._waiting:
                await self._send_first()

    async def _send_first(self) -> None:
        name, call = next(iter(self._waiting.items()))
        try:
            await self._api.send(call)
        except Unreachable:
            await asyncio.sleep(1)
            return
        except ApiRefused as error:
            if error.code != 409:
                log.warning("An Event was refused: %s", error)
        self._sent[name] = None
        del self._waiting[name]
        if len(self._sent) > _MOST_WAITING:
            del self._sent[next(iter(self._sent))]
