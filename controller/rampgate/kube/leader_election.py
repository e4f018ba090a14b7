"""Leader election. A Lease gives no fencing, so writes are also guarded by resourceVersion."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import Kind, Object, dig, version_guard
from rampgate.spec.resources import Key

log = logging.getLogger(__name__)
LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases")


def microtime() -> str:
    """The API server refuses a MicroTime that has fewer than six decimals."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@dataclass(eq=False)
class LeaderElection:
    """Times are taken from this process's own clock, so skew between nodes does not matter."""

    api: AsyncKubeClient
    lease: Key
    identity: str
    seconds: int = 15
    """How long others wait for a silent leader. It steps down after two thirds of that."""

    _leads_until: float = field(default=0.0, init=False)
    _last_seen: Object = field(default_factory=dict, init=False)
    _seen_at: float = field(default=0.0, init=False)
    _problem: str = field(default="", init=False)

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._leads_until

    async def run(self, elected: Callable[[], None]) -> None:
        """Runs until it is cancelled, then gives the Lease up so that no successor must wait."""
        try:
            while True:
                await asyncio.sleep(self.seconds / 8)
                led = self.leading
                await self.attempt()
                if self.leading and not led:
                    elected()
        finally:
            await self._resign()

    async def attempt(self) -> None:
        """Take or renew the Lease, if it is free or ours."""
        try:
            await self._acquire()
            self._problem = ""
        except UserError as error:
            if str(error) != self._problem:
                log.warning("the Lease %s: %s", self.lease, error)
            self._problem = str(error)

    async def _acquire(self) -> None:
        began = time.monotonic()
        timeout = self.seconds / 4
        found = await self.api.send(LEASES.get(self.lease), timeout)
        spec = found.get("spec", {})
        if spec != self._last_seen:
            self._last_seen = spec
            self._seen_at = time.monotonic()
        holder = spec.get("holderIdentity")
        if holder and holder != self.identity:
            self._leads_until = 0
            if time.monotonic() - self._seen_at < spec.get("leaseDurationSeconds", self.seconds):
                return
        body = LEASES.new(
            self.lease, version_guard(found) if found else None, spec=self._renewed(spec)
        )
        await self.api.send(LEASES.replace(body) if found else LEASES.create(body), timeout)
        if not self.leading:
            log.info("leading as %s", self.identity)
        self._leads_until = began + self.seconds * 2 / 3

    def _renewed(self, spec: Object) -> Object:
        renewed = spec | {"leaseDurationSeconds": self.seconds, "renewTime": microtime()}
        if spec.get("holderIdentity") == self.identity:
            return renewed
        return renewed | {
            "holderIdentity": self.identity,
            "acquireTime": renewed["renewTime"],
            "leaseTransitions": spec.get("leaseTransitions", -1) + 1,
        }

    async def _resign(self) -> None:
        if not self.leading:
            return
        self._leads_until = 0
        with contextlib.suppress(UserError):
            found = await self.api.send(LEASES.get(self.lease), 2)
            if dig(found, "spec", "holderIdentity") == self.identity:
                vacant = {"metadata": version_guard(found), "spec": {"holderIdentity": None}}
                await self.api.send(LEASES.patch(self.lease, vacant), 2)
