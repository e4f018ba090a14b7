"""With `workloadRef`, the template says what should serve."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rampgate.lifecycle import revisions
from rampgate.lifecycle.checkpoints import UNDO_SECONDS
from rampgate.routing import routing_of
from rampgate.spec.status import Status, TemplateStatus
from tests.released.release import assert_released_router_accepts
from tests.support.commands import outcome
from tests.support.lifecycle import POLICY
from tests.support.sizing import ReplicaSet, SizedRollout

BRIEF = POLICY | {"bake": "0s"}


class TemplatedRollout(SizedRollout):
    """Its revisions are marked and cleaned up too."""

    waiting = None

    def __init__(self, policy=BRIEF, **spec):
        self.marks, self.exposed_by, self.pinned = {}, (), {}
        super().__init__(policy, **spec)

    def snapshot(self):
        snapshot = super().snapshot()
        found = snapshot.revisions
        for name, revision in found.existing.items():
            standing, since = self.marks.get(name, (None, 0))
            services = {"exposed_by": self.exposed_by, "pinned_by": self.pinned.get(name)}
            found.existing[name] = replace(revision, standing=standing, since=since, **services)
        found = replace(found, template=TemplateStatus(name="bot", revision=self.template))
        if self.waiting:
            found = replace(found, template=None, wanted=None, waiting=self.waiting)
        rollout = revisions.with_revisions(snapshot.rollout, found, self.status.state)
        return replace(snapshot, rollout=rollout, revisions=found)

    def step(self, seconds=1, drained=True):
        status = super().step(seconds, drained)
        for name, standing in revisions.changed_standings(self.snapshot(), status):
            self.marks[name] = standing, self.now
        for name in revisions.surplus(self.snapshot(), status):
            del self.revisions[name]
            self.marks.pop(name, None)
        return status

    def release(self, *names):
        for name in names:
            self.push(name)
            self.until(lambda: self.status.serving == self.template)
            self.settle()

    def fail(self, name):
        self.push(name)
        self.until(lambda: name in self.shares)
        self.traffic(failing=0.9)
        self.step()
        return self.settle()


@pytest.fixture
def bot():
    return TemplatedRollout()


def test_a_release_leaves_nothing_to_tidy(bot):
    bot.release("v2")
    assert (bot.sizes, bot.status.warnings) == ({"v2": 4}, ())
    assert bot.true_conditions() == {"Ready", "Promoted"}


@pytest.mark.parametrize("ending", ["running", "failed"])
def test_a_template_that_returns_to_the_serving_revision_is_all_that_it_takes(bot, ending):
    bot.release("v2")
    bot.fail("v3") if ending == "failed" else bot.push("v3")
    bot.step(UNDO_SECONDS + 1)
    status = bot.push("v2")
    assert (status.run, status.warnings, bot.true_conditions()) == (2, (), {"Ready"})
    bot.step(UNDO_SECONDS + 1)
    bot.settle()
    assert bot.sizes == {"v2": 4}
    assert bot.push("v3").run == (2 if ending == "failed" else 3)


@pytest.mark.parametrize("policy", [POLICY, BRIEF], ids=["baking", "scaled-down"])
@pytest.mark.parametrize("spec", [{}, {"maxSurge": 1}, {"suspend": True}], ids=str)
def test_a_template_that_returns_to_an_earlier_revision_is_a_rollback(policy, spec):
    bot = TemplatedRollout(policy, **{k: v for k, v in spec.items() if k != "suspend"})
    bot.release("v2", "v3")
    bot.edit(**spec)
    bot.push("v2")
    assert "Stalled" not in bot.true_conditions()
    status = bot.settle()
    assert (status.phase, status.run, bot.shares, bot.sizes) == (
        "RolledBack",
        2,
        {"v2": 1},
        {"v2": 4},
    )
    assert (status.warnings, bot.true_conditions()) == ((), {"Ready"})
    assert bot.most_pods <= (5 if "maxSurge" in spec else 12)
    assert (bot.push("v3").run, bot.true_conditions()) == (2, {"Stalled"})


def test_a_revert_in_mid_run_is_no_verdict_on_the_candidate(bot):
    bot.release("v2")
    bot.push("v3")
    bot.until(lambda: "v3" in bot.shares)
    bot.push("v1")
    assert bot.settle().serving == "v1"
    assert bot.push("v3").phase in ("Progressing", "Holding")
    assert (bot.routing.run.control.name, bot.routing.run.candidate.name) == ("v1", "v3")


def test_a_rollback_by_hand_stalls_until_git_agrees_or_a_retry(bot):
    bot.release("v2")
    bot.command(rollback={})
    assert (bot.settle().serving, bot.true_conditions()) == ("v1", {"Stalled"})
    assert outcome(bot, "retry") == "applied"
    bot.until(lambda: bot.status.serving == "v2")


def test_a_template_that_is_still_changing_moves_nothing_and_is_not_promoted(bot):
    bot.release("v2")
    bot.waiting, bot.template = "it is changing", "v1"
    status = bot.step()
    assert (status.serving, status.template.revision) == ("v2", "v2")
    assert bot.true_conditions() == {"Reconciling"}
    bot.waiting, bot.template = None, "v2"
    bot.step()
    assert bot.true_conditions() == {"Ready", "Promoted"}


def test_a_run_is_still_guarded_while_the_template_changes(bot):
    bot.push("v2")
    bot.until(lambda: "v2" in bot.shares)
    bot.waiting = "it is changing"
    bot.traffic(failing=0.9)
    assert (bot.step().phase, bot.shares) == ("RolledBack", {"v1": 1})


def test_no_pod_starts_and_no_deadline_runs_while_a_service_would_lead_to_it(bot):
    bot.exposed_by = ("front",)
    bot.push("v2")
    bot.settle()
    status = bot.step(7200)
    assert (status.phase, status.reason, bot.sizes) == ("Holding", "AwaitingRouting", {"v1": 4})
    bot.exposed_by = ()
    bot.until(lambda: bot.status.serving == "v2")


def test_a_revision_keeps_its_pods_while_a_service_is_pinned_to_it():
    bot = TemplatedRollout(revisionHistoryLimit=0)
    bot.pinned = {"v1": "front"}
    bot.release("v2")
    assert bot.sizes == {"v1": 4, "v2": 4}
    bot.pinned = {}
    bot.settle()
    assert set(bot.revisions) == {"v2"}


def test_a_first_revision_that_never_came_up_is_replaced_outright(bot):
    bot.status, bot.marks = Status(), {}
    bot.revisions = {"v1": ReplicaSet(trouble="it crashes")}
    bot.settle()
    bot.push("v2")
    status = bot.settle()
    assert (status.run, status.serving, status.previous, bot.sizes) == (0, "v2", None, {"v2": 4})
    assert bot.true_conditions() == {"Ready"}


def test_a_restored_revision_that_is_slow_to_start_is_not_replaced_untested(bot):
    bot.push("v2")
    bot.status = Status()
    bot.revisions["v1"] = ReplicaSet(desired=4, starting=4, trouble="it is loading")
    status = bot.settle()
    assert (status.run, status.candidate, bot.shares) == (1, "v2", {"v1": 1})


def test_failed_candidates_do_not_cost_the_way_back():
    bot = TemplatedRollout(revisionHistoryLimit=2)
    bot.release("v2")
    for name in ("v3", "v4", "v5", "v6"):
        bot.fail(name)
    assert set(bot.revisions) == {"v1", "v2", "v5", "v6"}
    assert (bot.push("v3").run, bot.true_conditions()) == (5, {"Stalled"})


def test_a_revert_makes_a_revision_again_that_was_cleaned_up():
    bot = TemplatedRollout(revisionHistoryLimit=0)
    bot.release("v2")
    assert set(bot.revisions) == {"v2"}
    bot.push("v1")
    assert bot.shares == {"v2": 1}
    assert (bot.settle().run, bot.shares) == (1, {"v1": 1})


def test_with_no_replicas_in_the_spec_the_size_stands(bot):
    bot.edit(replicas=None)
    bot.release("v2")
    assert bot.sizes == {"v2": 4}


def test_released_routers_follow_a_release_and_a_revert(bot):
    bot.release("v2")
    statuses = [bot.status, bot.push("v1"), bot.settle()]
    assert assert_released_router_accepts(*statuses) == [routing_of(s).revision for s in statuses]


STEPS = st.one_of(
    st.tuples(st.just("push"), st.sampled_from(["v1", "v2", "v3", "v4"])),
    st.tuples(st.sampled_from(["tick", "promote", "rollback", "wait"]), st.none()),
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(STEPS, max_size=14))
def test_whenever_status_is_lost_the_same_revision_serves_and_none_that_lost_returns(steps):
    bot = TemplatedRollout(revisionHistoryLimit=1)
    for step, name in steps:
        if step == "push":
            bot.push(name)
        elif step == "promote":
            bot.tick()
            bot.leave(promote={"run": bot.status.run, "reason": "a test"})
        elif step == "rollback":
            bot.leave(rollback={})
        bot.step(UNDO_SECONDS + 1) if step == "wait" else bot.tick()
        assert set(bot.shares) <= set(bot.revisions)
    before = bot.settle()
    was_rejected = bot.marks.get(bot.template, (None,))[0] == "rolled-back"
    bot.status = Status()
    after = bot.step()
    assert after.serving == before.serving
    assert (after.reason == "CandidateRejected") == was_rejected
