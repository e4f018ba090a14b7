"""A rollout whose versions lose their pods, their Services or their requests as a test says."""

import time
from dataclasses import replace

from rampgate.evidence.client_counts import ClientCounts, RecentCounts
from rampgate.lifecycle.snapshot import Pods, ServicePort
from tests.support.lifecycle import POLICY, ManagedRollout, deployed


class WatchedRollout(ManagedRollout):
    def __init__(self, policy=POLICY | {"bake": "0s"}, **rollout):
        super().__init__(policy, **{"stable": deployed("v1")} | rollout)
        self.now = time.time() - 600
        self.seen = {}
        """Fields of the snapshot."""
        self.endpoints = {}
        """By Service: the names of its ready pods."""
        self._counts = {}

    def snapshot(self):
        snapshot = super().snapshot()
        versions = self.status.state.versions if self.status.state else ()
        clients = {v.identity: self._counts[v.name] for v in versions if v.name in self._counts}
        ports = {
            f"http://{name}.default.svc:80": ServicePort(
                name, {}, 80, frozenset((pod, 80) for pod in pods), bool(pods)
            )
            for name, pods in self.endpoints.items()
        }
        return replace(snapshot, clients=clients, service_ports=ports, **self.seen)

    def up(self, *names, pods=2):
        for name in names:
            self.pods[name] = Pods(template=name, desired=pods, ready=pods)
        return self

    def crash(self, name):
        self.set_pods(name, ready=0, trouble="CrashLoopBackOff")

    def delete(self, name):
        self.pods[name] = Pods(problem=f"Deployment {name} does not exist", missing=True)

    def answers(self, name, **counts):
        self._counts[name] = RecentCounts(ClientCounts(**counts), ClientCounts(**counts))

    def wait(self, seconds):
        """A look each second, and after the first few a look every five."""
        first = min(seconds, 10)
        for step in [1] * (first + (seconds - first) % 5) + [5] * ((seconds - first) // 5):
            self.look(step)
        return self.status

    @property
    def ready(self):
        return "Ready" in self.true_conditions()

    def told(self, *reasons):
        """The lines of the history that have one of these reasons, or else every alert."""
        return [e.reason for e in self.history if (e.reason in reasons if reasons else e.alert)]


def promoted(*names, **rollout):
    """v1, and then each of these in turn. The spec still has v1 as stable."""
    watched = WatchedRollout(**rollout).up("v1", *names)
    watched.look()
    for name in names:
        watched.promote(deployed(name))
    return watched
