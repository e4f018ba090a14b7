"""No order of commands, edits, restarts and evidence breaks a promise."""

import re

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rampgate.evidence.look_context import Evidence
from rampgate.lifecycle.command_queue import LONGEST_QUEUE
from rampgate.routing import rollback_in_force
from tests.support.commands import result, send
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
        self.seen = [self.managed.status]
        self.sent = {}
        self.holds = {"paused": False, "vetoed": False}
        self.salts = {}

    @rule(field=st.sampled_from(["stable", "candidate", "candidate"]), name=NAMES)
    def edit(self, field, name):
        self.managed.rollout[field] = backend(name)

    @rule(name=NAMES)
    def rename_candidate(self, name):
        self.managed.rollout["candidate"] = backend(name) | {"name": f"{name}b"}

    @rule(
        verb=st.sampled_from(
            ["rollback", "rollback", "approve", "pause", "resume", "veto", "retry"]
        ),
        age=st.sampled_from([1, 1, 2, 5]),
        to=st.none() | st.none() | NAMES,
        twice=st.booleans(),
    )
    def send_what_was_seen(self, verb, age, to, twice):
        """As the command line or a dialog does, which may have read the status a while ago."""
        if len(self.managed.status.pending.queue or ()) >= LONGEST_QUEUE:
            return
        seen = self.seen[-age:][0]
        fields = {"to": to} if verb == "rollback" else {}
        sent = send(self.managed, verb, seen, **fields)
        waiting = self.managed.status.commands
        if twice:
            send(self.managed, verb, seen, id=sent, **fields)
            assert self.managed.status.commands == waiting
        self.sent[sent] = verb, seen, result(self.managed, sent).outcome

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
        self._patch(**{verb: {"run": self.managed.status.run - stale, "reason": "because"}})

    @rule()
    def lift_veto(self):
        self._patch(veto={"lift": True})

    @rule(to=st.none() | NAMES)
    def rollback(self, to):
        self._patch(rollback={"to": to})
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
        obeyed = rollback_in_force(before) and managed.routing.stable
        after = managed.look(seconds)
        self.seen.append(after)
        self._check_results(before, after)
        self._check_holds(after, managed.history[known:])
        if obeyed and before.state.specs == after.state.specs:
            assert after.state.serving.identity == obeyed.identity
        reasons = [entry.reason for entry in managed.history[known:]]
        assert after.commands is None
        self._check_plan(before.state.run, after.state.run)
        self._check_serving(before, after, reasons)
        self._track_rejections(before, after, managed.history[known:])

    def _patch(self, **commands):
        """As kubectl does, with no id. It takes the place of a command of the same name."""
        for name in commands:
            replaced = getattr(self.managed.status.pending, name)
            self.sent.pop(replaced and replaced.id, None)
        self.managed.leave(**commands)

    def _check_results(self, before, after):
        for sent, (verb, seen, told) in self.sent.items():
            [outcome] = [each.outcome for each in after.results if each.id == sent]
            assert told in ("waiting", outcome)
            if outcome == "applied" and seen.run != before.run:
                assert verb == "rollback"
                assert before.state.serving.promoted_in == seen.run
            if outcome == "applied" and verb == "approve":
                assert seen.stage.index == before.stage.index
        self.sent = {}

    def _check_holds(self, after, entries):
        changes = {
            "Pause": {"paused": True},
            "Resume": {"paused": False},
            "Veto": {"vetoed": True},
            "LiftVeto": {"vetoed": False},
        }
        for entry in entries:
            self.holds |= changes.get(entry.reason, {})
        holds = after.state.holds
        assert {"paused": holds.paused, "vetoed": holds.veto is not None} == self.holds

    def _check_plan(self, before, after):
        if after:  # A number is one run's for good, through an edit that is undone too.
            salt, share = self.salts.get(self.managed.status.run, (after.salt, 0))
            assert salt == after.salt
            assert share <= after.share
            self.salts[self.managed.status.run] = salt, after.share
        if before and after and before.id == after.id:
            assert (after.plan, after.salt) == (before.plan, before.salt)
            assert after.share >= before.share
            assert before.limits.items() <= after.limits.items()

    def _check_serving(self, before, after, reasons):
        by_hand = {"StableChanged", "ForcedPromotion", "ManualRollback", "EditUndone"} & set(
            reasons
        )
        if "ForcedPromotion" in reasons:
            waiting = before.pending.in_order()
            assert before.run in [command.run for name, command, _ in waiting if name == "promote"]
        if after.serving == before.serving or by_hand or before.phase == "Promoted":
            return
        run = before.state.run
        assert after.serving == run.candidate.name
        assert not rollback_in_force(before)
        assert not any(self.holds.values())
        assert not any(s.approval for s in run.plan.stages) or run.approved or "Approve" in reasons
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
                lost = re.match(r"Rolled back (?:from )?(v\db?)", entry.message)
                self.banned |= {lost[1]} - {before.serving} if lost else set()
                self.banned |= {lost[1]} if lost and "from" in lost[0] else set()
                self.banned -= set(re.findall(r" to (v\db?)", entry.message))

    @invariant()
    def nothing_rolled_back_serves(self):
        assert not set(self.managed.servers) & self.banned


TestRollout = Rollout.TestCase
TestRollout.settings = settings(max_examples=150, stateful_step_count=25)
