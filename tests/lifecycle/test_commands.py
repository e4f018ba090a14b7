"""A command does what its sender saw, and its sender learns what came of it."""

import pytest

from rampgate.errors import UserError
from rampgate.lifecycle.command_queue import LONGEST_QUEUE
from rampgate.lifecycle.commands import MAX_RESULTS, available
from rampgate.routing import routing_of
from tests.released.release import assert_released_router_accepts
from tests.support.commands import outcome, result, send
from tests.support.lifecycle import POLICY, ManagedRollout, backend

TWO_GATES = POLICY | {
    "stages": [
        {"canary": {"percent": 10}},
        {"approval": {}},
        {"canary": {"percent": 50}},
        {"approval": {}},
    ]
}


def running(policy=POLICY):
    managed = ManagedRollout(policy, candidate=backend("v2"))
    managed.look()
    return managed


def promoted_twice():
    managed = ManagedRollout()
    managed.promote(backend("v2"))
    managed.promote(backend("v3"))
    return managed


def test_commands_that_wait_together_apply_in_order_and_each_has_its_result():
    managed = running()
    sent = [
        send(managed, "veto", reason="legal"),
        send(managed, "pause"),
        send(managed, "approve"),
        send(managed, "veto", reason="freeze"),
        send(managed, "resume"),
    ]
    assert {result(managed, each).outcome for each in sent} == {"waiting"}
    managed.look()
    outcomes = [result(managed, each).outcome for each in sent]
    assert outcomes == ["applied", "applied", "refused", "applied", "applied"]
    assert "awaits no approval" in result(managed, sent[2]).message
    assert (managed.routing.run.veto, managed.routing.run.paused) == ("freeze", False)


def test_a_command_that_is_sent_again_is_applied_once():
    managed = running()
    assert outcome(managed, "pause", id="a") == "applied"
    assert outcome(managed, "resume") == "applied"
    assert outcome(managed, "pause", id="a") == "applied"
    managed.command(pause={"id": "a"})
    assert not managed.routing.run.paused
    assert [entry.reason for entry in managed.history].count("Pause") == 1


def test_a_full_queue_refuses_all_but_a_rollback_and_loses_no_history():
    managed = running()
    for _ in range(LONGEST_QUEUE + 1):
        send(managed, "pause")
    with pytest.raises(UserError, match="already wait"):
        send(managed, "veto")
    for _ in range(100):
        sent = send(managed, "rollback")
    assert managed.servers == {"v1"}
    assert len(managed.status.pending.queue) == 2 * LONGEST_QUEUE
    assert managed.look().phase == "RolledBack"
    assert result(managed, sent).outcome == "unchanged"
    assert [entry.reason for entry in managed.history].count("Pause") == LONGEST_QUEUE + 1
    for _ in range(MAX_RESULTS):
        managed.command(rollback={})
    assert len(managed.status.results) == MAX_RESULTS


@pytest.mark.parametrize("start", [running, promoted_twice])
def test_a_rollback_to_nonsense_is_refused_at_once_and_moves_nobody(start):
    managed = start()
    before, phase = managed.routing.revision, managed.status.phase
    sent = send(managed, "rollback", to="nonsense")
    assert result(managed, sent).outcome == "refused"
    assert "v1" in result(managed, sent).message
    assert managed.status.pending.rollback is None
    assert managed.routing.revision == before
    assert managed.look().phase in (phase, "Holding")
    assert result(managed, sent).outcome == "refused"
    assert managed.status.state.rejected == ()


def test_an_approval_never_passes_a_later_gate():
    managed = running(TWO_GATES)
    early = managed.status
    first = managed.run_until(reason="AwaitingApproval")
    assert outcome(managed, "approve", early) == "refused"
    assert outcome(managed, "approve", first) == "applied"
    managed.run_until(reason="AwaitingApproval")
    assert outcome(managed, "approve", first) == "refused"
    assert (managed.status.stage.index, managed.status.reason) == (3, "AwaitingApproval")


def test_a_retry_lifts_only_the_version_that_its_sender_saw():
    managed = running()
    managed.command(rollback={})
    managed.edit(candidate=backend("v3"))
    seen = managed.command(rollback={})
    managed.edit(candidate=backend("v2"))
    assert outcome(managed, "retry", seen) == "refused"
    assert outcome(managed, "retry") == "applied"


def test_retry_is_offered_only_while_it_has_a_version_to_try():
    managed = running()
    assert available(managed.command(rollback={})) == ["retry"]
    assert available(managed.edit(candidate=None)) == []
    assert available(managed.edit(stable=backend("v2"))) == ["retry"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_rollback_of_one_run_leaves_the_next_alone(by_hand):
    managed = running()
    seen = managed.status
    managed.edit(candidate=backend("v3"))
    if by_hand:
        managed.leave(rollback={"id": "a", "run": 1})
    else:
        send(managed, "rollback", seen, id="a")
    assert managed.servers == {"v1", "v3"}
    managed.look()
    assert managed.servers == {"v1", "v3"}
    assert "for run 1, and this is run 2" in result(managed, "a").message


AFTERWARDS = {
    "nothing": lambda managed: managed.promote(backend("v2")),
    "the next run": lambda managed: (
        managed.promote(backend("v2")),
        managed.edit(candidate=backend("v3")),
    ),
    "an edit of stable": lambda managed: managed.edit(stable=backend("v2"), candidate=None),
}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_a_rollback_takes_out_a_candidate_that_has_just_been_promoted(afterwards):
    managed = running()
    seen = managed.status
    AFTERWARDS[afterwards](managed)
    sent = send(managed, "rollback", seen)
    assert managed.servers == {"v1"}
    assert assert_released_router_accepts(managed.status) == [managed.routing.revision]
    managed.look()
    assert (result(managed, sent).outcome, managed.status.serving) == ("applied", "v1")
    assert managed.servers == ({"v1", "v3"} if afterwards == "the next run" else {"v1"})


def test_a_late_rollback_spares_a_serving_version_that_has_the_candidates_name():
    managed = ManagedRollout()
    managed.promote(backend("next", systemPrompt="a"))
    seen = managed.edit(candidate=backend("next", systemPrompt="b"))
    managed.command(rollback={})
    assert outcome(managed, "rollback", seen) == "unchanged"
    assert managed.routing.stable.backend.system_prompt == "a"


def test_rollbacks_add_up_while_the_controller_is_down_for_released_routers_too():
    managed, statuses = promoted_twice(), []
    for to, serves in [(None, "v2"), ("v1", "v1"), (None, "v1"), ("v2", "v1"), ("v3", "v1")]:
        send(managed, "rollback", to=to)
        assert managed.servers == {serves}
        statuses.append(managed.status)
    revisions = [routing_of(status).revision for status in statuses]
    assert assert_released_router_accepts(*statuses) == revisions
    assert managed.look().serving == "v1"
    outcomes = sorted(each.outcome for each in managed.status.results)
    assert outcomes == ["applied", "applied", "refused", "refused", "unchanged"]


def remove_and_put_back(managed):
    managed.edit(candidate=None)
    managed.look(3600)
    managed.edit(candidate=backend("v2"))


def edit_policy_and_retry(managed):
    managed.policy = POLICY | {"stages": [{"canary": {"percent": 50}}]}
    assert outcome(managed, "retry") == "applied"


def roll_back_and_retry(managed):
    assert "stands" in managed.command(rollback={}).warnings[0]
    assert outcome(managed, "retry") == "applied"


@pytest.mark.parametrize(("hold", "lift"), [("pause", {}), ("veto", {"lift": True})])
@pytest.mark.parametrize(
    "event",
    [
        lambda managed: managed.edit(candidate=backend("v3")),
        lambda managed: managed.edit(stable=backend("v0")),
        remove_and_put_back,
        edit_policy_and_retry,
        roll_back_and_retry,
    ],
)
def test_a_hold_stands_until_a_person_lifts_it(hold, lift, event):
    managed = running()
    send(managed, hold)
    event(managed)
    for _ in range(5):
        managed.traffic()
        managed.look()
    assert (managed.status.run, managed.status.reason) == (2, "Vetoed" if lift else "Paused")
    assert len(managed.servers) == 1
    assert outcome(managed, "veto" if lift else "resume", **lift) == "applied"
    managed.run_until(phase="Promoted")


def test_a_hold_is_lifted_between_runs():
    managed = running()
    managed.command(pause={}, veto={}, rollback={})
    assert available(managed.status) == ["resume", "veto", "retry"]
    assert managed.command(resume={}, veto={"lift": True}).warnings == ()
    managed.promote(backend("v3"))
