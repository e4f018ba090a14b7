"""Whose routers take a new release next. A bad one must not reach every rollout at once.

Rollouts go in batches, and a batch begins only when every router of the last one is ready. The
label says who is in it, so a controller that restarts goes on waiting.
"""

import logging
from collections.abc import Callable

from rampgate.kube.calls import Object, label
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key

log = logging.getLogger(__name__)

UPGRADING_LABEL = f"{GROUP}/upgrading"
BATCH = 3


class RouterUpgrades:
    def __init__(self, release: str, wake: Callable[[Key], None]) -> None:
        self._release = release
        self._wake = wake
        self._places = BATCH
        """Those that are left in the present batch."""
        self._unfinished: set[Key] = set()
        self._waiting: set[Key] = set()

    def is_due(self, deployment: Object | None) -> bool:
        """Routers with no ready pod have nothing to lose, and may need the new release."""
        return bool(deployment and deployment["release"] != self._release and deployment["ready"])

    def is_under_way(self, deployment: Object | None) -> bool:
        if not (deployment and label(deployment, UPGRADING_LABEL)):
            return False
        is_ready = deployment["rolled_out"] and deployment["ready"] >= deployment["replicas"]
        return deployment["release"] == self._release and not is_ready

    def is_waiting(self, rollout: Key) -> bool:
        return rollout in self._waiting

    def has_turn(self, rollout: Key) -> bool:
        """One that has not is woken when the next batch may begin."""
        if rollout not in self._unfinished and self._places:
            log.info("Upgrading the routers", extra={"rollout": str(rollout)})
            self._places -= 1
            self._unfinished.add(rollout)
        if rollout in self._unfinished:
            self._waiting.discard(rollout)
        else:
            self._waiting.add(rollout)
        return rollout in self._unfinished

    def deployment_changed(self, rollout: Key, deployment: Object | None) -> None:
        if self.is_under_way(deployment):
            if rollout not in self._unfinished:  # Another controller began this batch.
                self._places = 0
            self._unfinished.add(rollout)
        elif not self.is_due(deployment):
            self.withdraw(rollout)

    def withdraw(self, rollout: Key) -> None:
        """Its upgrade is over, or cannot begin."""
        self._waiting.discard(rollout)
        self._unfinished.discard(rollout)
        if self._places < BATCH and not self._unfinished:
            self._places = BATCH
            for waiting in sorted(self._waiting):
                self._wake(waiting)
