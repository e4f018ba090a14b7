"""One rollout, its spec and its evidence, driven through the decision code alone."""

import itertools
import math
from dataclasses import replace

from rampgate.evidence.builder import BatchBuilder
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import fold
from rampgate.evidence.look_context import Coverage, Evidence
from rampgate.lifecycle import steps
from rampgate.lifecycle.scaling import replicas_to_set
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.routing import routing_of
from rampgate.spec.backend import Workload
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import Commands, Status
from tests.support.decisions import count_ending

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "5pp"}],
    "stages": [{"canary": {"percent": 10}}, {"canary": {"percent": 50}}],
}


def backend(name, **fields):
    return {"name": name, "url": f"http://{name}"} | fields


def deployed(name, **workload):
    return backend(name, workload={"name": name} | workload)


class ManagedRollout:
    def __init__(self, policy=POLICY, **rollout):
        self.policy = policy
        self.rollout = {"policy": "p", "stable": backend("v1")} | rollout
        self.status, self.history, self.generation, self.now = Status(), [], 1, 1e9
        self.pods, self.problem, self.unready, self.sums = {}, None, None, {}
        self._numbers = itertools.count()

    def edit(self, **fields):
        self.rollout = {k: v for k, v in (self.rollout | fields).items() if v is not None}
        self.generation += 1
        return self.look()

    def leave(self, **commands):
        given = parse(Commands, self.status.pending.dump() | commands)
        self.status = self.status.replace(commands=given)

    def command(self, **commands):
        self.leave(**commands)
        return self.look()

    def snapshot(self):
        rollout = parse(RolloutSpec, self.rollout)
        backends = [*rollout.backend_paths().values()]
        backends += [v.backend for v in self.status.state.versions] if self.status.state else []
        missing = Pods(problem="it does not exist")
        workloads = {
            b.workload: self.pods.get(b.workload.name, missing) for b in backends if b.workload
        }
        policy = parse(PolicySpec, self.policy)
        key = Key("default", "bot")
        fields = (rollout, policy, self.problem, workloads, self.unready)
        return Snapshot(key, self.status, self.generation, "", *fields)

    def look(self, seconds=1, **coverage):
        self.now += seconds
        update = steps.prepare(self.snapshot(), self.now, f"entropy {next(self._numbers)}")
        if run := update.state.measured_run:
            evidence = Evidence(cohorts=self.sums.get(run.id, {}), coverage=Coverage(**coverage))
            steps.take_look(update, run, evidence)
        # Through JSON, as after a restart.
        self.status = Status.model_validate(steps.finish(update).dump())
        self.history += [e for e in self.status.state.journal if e not in self.history]
        return self.status

    def traffic(self, units=400, failing=0.0):
        """New units in both arms, of which the candidate fails a share."""
        run, allocation = self.routing.run, self.routing.allocation
        if allocation is None or self.status.state.bake:
            return
        builder = BatchBuilder(run.plan)[allocation.cohort]
        for index, arm in itertools.product(range(units), (CONTROL, CANDIDATE)):
            bad = arm == CANDIDATE and index < failing * units
            builder.add(0, next(self._numbers), self.now, {arm: int(bad)}, allocation.share)
        cohorts = self.sums.setdefault(run.id, {})
        fold(cohorts.setdefault(allocation.cohort, CohortSums.empty(run.plan)), builder.build(), {})

    def serve_everyone(self, units, failing, abandoning):
        """New units in a bake, on whichever version serves."""
        run, allocation = self.routing.run, self.routing.allocation
        builder, arm = BatchBuilder(run.plan)[allocation.cohort], allocation.arm(0.5)
        for index in range(units):
            unit = next(self._numbers)
            error = math.nan if index < abandoning * units else float(index < failing * units)
            count_ending(builder, unit, arm, self.now, 1, error)
            builder.add(0, unit, self.now, {} if math.isnan(error) else {arm: error}, 1)
        cohorts = self.sums.setdefault(run.id, {})
        fold(cohorts.setdefault(allocation.cohort, CohortSums.empty(run.plan)), builder.build(), {})

    def run_until(self, **fields):
        for _ in range(12):
            self.look()
            if all(getattr(self.status, name) == value for name, value in fields.items()):
                return self.status
            self.traffic()
        raise AssertionError(self.status.public())

    def promote(self, candidate):
        self.edit(candidate=candidate)
        return self.run_until(phase="Promoted", serving=candidate["name"])

    def set_pods(self, name, **fields):
        self.pods[name] = replace(self.pods.get(name, Pods(template="a")), **fields)

    def orders(self, drained=True):
        wanted: dict[Workload, int] = replicas_to_set(self.snapshot(), self.status, drained)
        return {workload.name: replicas for workload, replicas in wanted.items()}

    @property
    def routing(self):
        return routing_of(self.status)

    @property
    def servers(self):
        """The names of the backends that get any request."""
        routing = self.routing
        starts = (
            (0, *(part.end for part in routing.allocation.slices)) if routing.allocation else ()
        )
        arms = {routing.allocation.arm(start) for start in starts if start < 1} or {-1}
        return {(routing.run.arms[arm] if arm >= 0 else routing.stable).name for arm in arms}

    def true_conditions(self):
        return {c.type for c in self.status.conditions if c.status == "True"}
