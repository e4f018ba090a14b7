"""A rollout with `workloadRef`, whose revisions' pods start and stop as a test says."""

from dataclasses import dataclass

from rampgate.lifecycle.revisions import with_revisions
from rampgate.lifecycle.snapshot import Pods, Revision, Revisions, Snapshot
from rampgate.routing import shares_by_version
from rampgate.spec.backend import Backend
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout
from tests.support.lifecycle import POLICY, ManagedRollout, deployed


@dataclass
class ReplicaSet:
    desired: int = 0
    starting: int = 0
    ready: int = 0
    stopping: int = 0
    trouble: str | None = None
    """While it is set, no pod becomes ready."""

    @property
    def count(self):
        return self.starting + self.ready + self.stopping

    def scale(self, replicas):
        """Unready pods are removed first."""
        ready = min(self.ready, replicas)
        self.stopping += max(self.desired - replicas, 0)
        self.desired, self.ready, self.starting = replicas, ready, replicas - ready

    def start(self, pods):
        started = 0 if self.trouble else min(pods, self.starting)
        self.starting -= started
        self.ready += started

    def stop(self, pods):
        self.stopping -= min(pods, self.stopping)


class SizedRollout(ManagedRollout):
    def __init__(self, policy=POLICY, **spec):
        super().__init__(policy)
        self.rollout = {"policy": "p", "workloadRef": {"name": "bot"}, "replicas": 4} | spec
        self.revisions, self.template = {"v1": ReplicaSet()}, "v1"
        self.most_pods = 0
        self.settle()

    def push(self, name, trouble=None):
        self.revisions.setdefault(name, ReplicaSet(trouble=trouble))
        self.template = name
        return self.step()

    def snapshot(self):
        backends = {name: parse(Backend, deployed(name)) for name in self.revisions}
        key, spec = Key("default", "bot"), parse(DeclaredRollout, self.rollout)
        existing = {
            name: Revision(backends[name], each.desired) for name, each in self.revisions.items()
        }
        found = Revisions(key, spec.replicas, existing, wanted=backends[self.template])
        rollout = with_revisions(spec, found, self.status.state)
        workloads = {backends[name].workload: self._pods(name) for name in backends}
        fields = (rollout, parse(PolicySpec, self.policy), None, workloads)
        return Snapshot(key, self.status, self.generation, "", *fields, revisions=found)

    def _pods(self, name):
        revision = self.revisions[name]
        return Pods(
            name,
            revision.desired,
            revision.ready,
            labels={REVISION_LABEL: name},
            surplus=revision.stopping,
            trouble=revision.trouble if revision.starting else None,
        )

    def step(self, seconds=1, drained=True):
        """One look, and the scaling that follows it."""
        self.look(seconds)
        for name, replicas in self.orders(drained).items():
            self.revisions[name].scale(replicas)
        self.most_pods = max(self.most_pods, self.count)
        return self.status

    def tick(self, traffic=False):
        """Every pod starts or stops, and a look follows."""
        for revision in self.revisions.values():
            revision.start(revision.starting)
            revision.stop(revision.stopping)
        if traffic and self.status.state.run and not self.status.state.leaving:
            self.traffic()
        return self.step()

    def settle(self, ticks=30):
        for _ in range(ticks):
            before = self.status.state, self.sizes, self.count
            self.tick()
            if before == (self.status.state, self.sizes, self.count):
                return self.status
        raise AssertionError(self.sizes)

    def until(self, condition):
        for _ in range(100):
            if condition():
                return self.status
            self.tick(traffic=True)
        raise AssertionError((self.sizes, self.status.public()))

    @property
    def count(self):
        return sum(revision.count for revision in self.revisions.values())

    @property
    def sizes(self):
        return {name: each.desired for name, each in self.revisions.items() if each.desired}

    @property
    def shares(self):
        return {version.name: round(share, 6) for version, share in shares_by_version(self.routing)}
