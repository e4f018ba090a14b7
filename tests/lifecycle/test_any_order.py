"""No order of commands, edits, restarts and evidence breaks a promise."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rampgate.evidence.look_context import Evidence
from tests.support.decisions import decided
from tests.support.lifecycle import POLICY, ManagedRollout, backend

NAMES = st.sampled_from(["v1", "v2", "v3"])
STAGES = st.sampled_from(
    [
        [{"canary": {"percent": 50}}],
        [{"shadow": {}}, {"canary": {"percent": 50}}, {"approval": {}}],
        [{"canary": {"percent": 20}}, {"holdback": {"percent": 5, "duration": "1h"}}],
        [{"canary": {"percent": 5}}, {"canary": {"percent": 50}}, {"canary": {"percent": 80}}],
    ]
)


class Rollout(RuleBasedStateMachine):
    """Every look passes the status through JSON, which is all that a restart keeps."""

    @initialize(stages=STAGES)
    def start(self, stages):
        self.managed = ManagedRollout(POLICY | {"stages": stages}, candidate=backend("v2"))
        self.managed.look()
        self.banned = set()

    @rule(field=st.sampled_from(["stable", "candidate", "candidate"]), name=NAMES)
    def edit(self, field, name):
        self.managed.rollout[field] = backend(name)

    @rule()
    def remove_candidate(self):
        self.managed.rollout.pop("candidate", None)

    @rule(stages=STAGES, margin=st.sampled_from(["5pp", "90pp"]))
    def edit_policy(self, stages, margin):
        guardrails = [{"name": "errors", "errors": {}, "margin": margin}]
        self.managed.policy = POLICY | {"stages": stages, "guardrails": guardrails}

    @rule(
        verb=st.sampled_from(["pause", "resume", "approve", "veto", "retry", "promote"]),
        stale=st.sampled_from([0, 0, 1]),
    )
    def command(self, verb, stale):
        self.managed.leave(**{verb: {"run": self.managed.status.run - stale, "reason": "because"}})

    @rule()
    def lift_veto(self):
        self.managed.leave(veto={"lift": True})

    @rule(to=st.none() | NAMES)
    def rollback(self, to):
        self.managed.leave(rollback={"to": to})
        assert len(self.managed.servers) == 1

    @rule(failing=st.sampled_from([0, 0, 0, 0.6]), looks=st.integers(1, 4))
    def serve(self, failing, looks):
        for _ in range(looks):
            self.managed.traffic(200, failing)
            self.look(1)

    @rule(seconds=st.sampled_from([1, 1, 4000, 20 * 86_400]))
    def look(self, seconds):
        managed = self.managed
        before, known = managed.status, len(managed.history)
        after = managed.look(seconds)
        reasons = [entry.reason for entry in managed.history[known:]]
        assert after.commands is None
        self._check_plan(before.state.run, after.state.run)
        self._check_serving(before, after, reasons)
        self._track_rejections(before, after, managed.history[known:])

    def _check_plan(self, before, after):
        if before and after and before.id == after.id:
            assert (after.plan, after.salt) == (before.plan, before.salt)
            assert after.share >= before.share
            assert before.limits.items() <= after.limits.items()

    def _check_serving(self, before, after, reasons):
        by_hand = {"StableChanged", "ForcedPromotion", "ManualRollback"} & set(reasons)
        if "ForcedPromotion" in reasons:
            assert before.pending.promote.run == before.run
        if after.serving == before.serving or by_hand or before.phase == "Promoted":
            return
        run = before.state.run
        assert after.serving == run.candidate.name
        assert not before.pending.rollback
        assert not run.paused or before.pending.resume
        assert run.veto is None or before.pending.veto.lift
        assert (
            not any(s.approval for s in run.plan.stages) or run.approved or before.pending.approve
        )
        [errors] = self._verdict_metrics(run)
        assert min(errors.control.units, errors.candidate.units) >= 100
        assert errors.difference <= errors.margin

    def _verdict_metrics(self, run):
        at_verdict = run.replace(stage=run.plan.verdict_stage, share=min(run.share, 0.5), won=False)
        return decided(at_verdict, Evidence(self.managed.sums[run.id]), self.managed.now).metrics

    def _track_rejections(self, before, after, entries):
        for entry in entries:
            if entry.reason == "Retry":
                self.banned -= {after.candidate}
            elif entry.kind == "transition" and entry.phase == "RolledBack":
                run = before.state.run
                self.banned |= {run.candidate.name} if run and entry.run == before.run else set()
                self.banned |= (
                    {before.serving} - {after.serving}
                    if not run and before.phase == "Promoted"
                    else set()
                )

    @invariant()
    def nothing_rolled_back_serves(self):
        assert not self.managed.servers & self.banned


TestRollout = Rollout.TestCase
TestRollout.settings = settings(max_examples=150, stateful_step_count=25)
