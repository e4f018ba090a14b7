"""What edits and commands do to a rollout."""

import pytest

from tests.support.lifecycle import POLICY, ManagedRollout, backend

WITH_APPROVAL = POLICY | {"stages": [*POLICY["stages"], {"approval": {}}]}
WITH_HOLDBACK = POLICY | {
    "stages": [*POLICY["stages"], {"holdback": {"percent": 5, "duration": "1d"}}]
}


@pytest.fixture
def running():
    managed = ManagedRollout(candidate=backend("v2"))
    managed.look()
    managed.look()
    assert managed.servers == {"v1", "v2"}
    return managed


@pytest.fixture
def promoted():
    managed = ManagedRollout()
    managed.promote(backend("v2"))
    return managed


def test_with_no_candidate_stable_serves_alone():
    managed = ManagedRollout()
    assert (managed.look().phase, managed.servers, managed.true_conditions()) == (
        "Idle",
        {"v1"},
        {"Ready"},
    )


def test_a_good_candidate_is_promoted_and_is_the_next_runs_control(promoted):
    assert (promoted.servers, promoted.status.previous) == ({"v2"}, "v1")
    assert promoted.true_conditions() == {"Ready", "Promoted"}
    promoted.edit(candidate=backend("v3"))
    promoted.look()
    assert (promoted.status.run, promoted.servers) == (2, {"v2", "v3"})
    assert promoted.true_conditions() == {"Reconciling"}


def test_a_bad_candidate_is_rolled_back_and_stalls_until_the_spec_drops_it(running):
    running.traffic(failing=0.5)
    assert (running.look().phase, running.servers) == ("RolledBack", {"v1"})
    assert running.true_conditions() == {"Stalled"}
    running.edit(candidate=None)
    assert running.true_conditions() == {"Ready"}


def test_time_alone_never_promotes(running):
    assert running.look(seconds=15 * 86_400).phase == "Stopped"
    assert (running.look().run, running.servers) == (1, {"v1"})


@pytest.mark.parametrize(
    "edit",
    [{}, {"candidate": backend("v2", headers={"x-a": "b"}, timeout="1s")}, {"notify": []}],
    ids=["same", "headers", "other-field"],
)
def test_an_edit_that_changes_no_identity_moves_nothing(running, edit):
    running.look()
    before = running.routing.revision
    running.edit(**edit)
    assert running.routing.revision == before
    assert running.routing.run.candidate.backend == running.snapshot().rollout.candidate


def test_an_edit_of_the_policy_waits_for_the_next_run(running):
    plan_hash = running.status.plan_hash
    running.policy = POLICY | {"guardrails": [{"name": "errors", "errors": {}, "margin": "90pp"}]}
    assert "applies to the next run" in running.look().warnings[-1]
    running.traffic(failing=0.5)
    assert (running.look().phase, running.status.plan_hash) == ("RolledBack", plan_hash)


def test_a_new_candidate_starts_afresh_with_no_old_evidence_or_command():
    managed = ManagedRollout(WITH_APPROVAL, candidate=backend("v2"))
    managed.run_until(reason="AwaitingApproval")
    old = managed.routing.run
    managed.leave(approve={"run": 1})
    status = managed.edit(candidate=backend("v3"))
    new = managed.routing.run
    assert (status.run, status.stage.index, new.approved, new.paused) == (2, 0, None, False)
    assert (new.id, new.salt) != (old.id, old.salt)
    assert all(metric.candidate.units == 0 for metric in status.metrics)


def test_a_new_stable_restarts_the_run_against_it(running):
    running.edit(stable=backend("v0"))
    running.look()
    assert (running.status.run, running.servers) == (2, {"v0", "v2"})


@pytest.mark.parametrize("edit", [{"candidate": None}, {"stable": backend("v2")}])
def test_tidying_the_spec_keeps_the_promotion_and_the_way_back(promoted, edit):
    assert (promoted.edit(**edit).phase, promoted.servers) == ("Promoted", {"v2"})
    assert (promoted.command(rollback={}).phase, promoted.servers) == ("RolledBack", {"v1"})
    assert (promoted.edit().run, promoted.servers) == (1, {"v1"})


def test_an_edit_of_stable_reverts_a_promotion(promoted):
    status = promoted.edit(stable=backend("v0"))
    assert (status.run, status.previous, promoted.servers) == (1, "v2", {"v0"})
    assert "Promoted" not in promoted.true_conditions()


def test_routers_obey_a_rollback_before_the_controller_sees_it(running, promoted):
    for managed in (running, promoted):
        managed.leave(rollback={})
        assert managed.servers == {"v1"}


@pytest.mark.parametrize("first", [{"pause": {}}, {"veto": {}}])
def test_a_held_run_stays_put_and_can_still_be_rolled_back_by_a_guardrail(running, first):
    running.command(**first)
    stage = running.status.stage.index
    running.traffic()
    assert (running.look().phase, running.status.stage.index) == ("Holding", stage)
    running.traffic(failing=0.8)
    assert running.look().phase == "RolledBack"


@pytest.mark.parametrize(
    ("hold", "release"), [({"pause": {}}, {"resume": {}}), ({"veto": {}}, {"veto": {"lift": True}})]
)
def test_a_released_run_goes_on(running, hold, release):
    running.command(**hold)
    running.command(**release)
    running.run_until(phase="Promoted")


def test_a_guardrail_acts_while_the_run_awaits_approval():
    managed = ManagedRollout(WITH_APPROVAL, candidate=backend("v2"))
    managed.run_until(reason="AwaitingApproval")
    managed.traffic(2000, failing=0.5)
    assert managed.command(approve={"run": 1}).phase == "RolledBack"


def test_an_approval_counts_only_for_its_run_and_only_when_awaited():
    managed = ManagedRollout(WITH_APPROVAL, candidate=backend("v2"))
    managed.look()
    managed.command(approve={"run": 1})
    managed.run_until(reason="AwaitingApproval")
    for wrong in ({}, {"run": 7}):
        assert managed.command(approve=wrong).phase == "Holding"
    assert [entry.reason for entry in managed.history].count("CommandIgnored") == 3
    assert managed.command(approve={"run": 1}).phase == "Promoted"


def test_a_rollback_outranks_other_commands_and_repeating_it_changes_nothing(promoted):
    promoted.promote(backend("v3"))
    for _ in range(2):
        status = promoted.command(rollback={"reason": "INC-42"}, retry={"run": 2})
        assert (status.phase, status.commands, promoted.servers) == ("RolledBack", None, {"v2"})
    assert "INC-42" in status.message
    assert promoted.command(rollback={"to": "v1"}).serving == "v1"


def test_a_rollback_to_an_unknown_name_still_ends_the_run(running):
    assert "v9 is no earlier version" in running.command(rollback={"to": "v9"}).message
    assert running.servers == {"v1"}


def test_a_rollback_catches_a_candidate_that_the_controller_has_not_started():
    managed = ManagedRollout(candidate=backend("v2"))
    assert (managed.command(rollback={}).phase, managed.servers) == ("RolledBack", {"v1"})


@pytest.mark.parametrize("field", ["stable", "candidate", "passthrough"])
def test_a_rolled_back_backend_stays_out_whichever_field_names_it(running, field):
    running.command(rollback={})
    running.promote(backend("v3"))
    running.edit(**{field: backend("v2")})
    assert (running.servers, running.routing.state.passthrough) == ({"v3"}, None)
    assert "rolled back" in " ".join([running.status.message, *running.status.warnings])
    assert ("Promoted" in running.true_conditions()) == (field != "candidate")


def test_retry_gives_a_rolled_back_candidate_a_fresh_run(running):
    running.command(rollback={})
    assert running.command(retry={"run": 1}).run == 2
    running.run_until(phase="Promoted", serving="v2")


def test_retry_tries_a_rolled_back_stable_as_a_candidate(promoted):
    promoted.edit(stable=backend("v2"), candidate=None)
    promoted.command(rollback={})
    assert promoted.true_conditions() == {"Stalled"}
    promoted.command(retry={"run": 1})
    promoted.run_until(phase="Promoted", serving="v2", run=2)


def test_a_forced_promotion_needs_a_reason_and_is_recorded_as_an_override(running):
    assert running.command(promote={"run": 1}).serving == "v1"
    assert running.command(promote={"run": 1, "reason": "launch", "by": "ops"}).serving == "v2"
    assert [(e.override, e.by) for e in running.history[-2:]] == [(True, "ops")] * 2


def test_an_invalid_spec_starts_nothing_and_is_not_a_promotion(promoted):
    promoted.problem = "spec.policy: is missing"
    status = promoted.edit(candidate=backend("v3"))
    assert (status.reason, status.run, promoted.true_conditions()) == (
        "InvalidSpec",
        1,
        {"Stalled"},
    )
    promoted.problem = None
    assert promoted.look().run == 2


def test_an_invalid_edit_leaves_a_run_guarded(running):
    running.problem = "spec.policy: is missing"
    running.traffic(failing=0.5)
    assert running.look().phase == "RolledBack"
    assert "errors" in running.status.message


def test_a_holdback_follows_the_promotion_and_its_guardrails_still_roll_back():
    managed = ManagedRollout(WITH_HOLDBACK)
    managed.promote(backend("v2"))
    managed.edit(candidate=None)
    assert (managed.status.phase, managed.servers) == ("Promoted", {"v1", "v2"})
    managed.traffic(failing=0.9)
    assert (managed.look().phase, managed.servers) == ("RolledBack", {"v1"})


@pytest.mark.parametrize(
    ("candidate", "trusted"),
    [
        ({"url": "https://api.example.com/v2"}, True),
        ({"url": "http://api.example.com"}, False),
        ({"url": "https://other.example.com"}, False),
        ({"url": "https://other.example.com", "forwardCredentials": True}, True),
        ({"service": {"name": "v2"}}, True),
    ],
)
def test_who_sees_credentials_does_not_change_with_promotion(candidate, trusted):
    managed = ManagedRollout(stable=backend("v1", url="https://api.example.com"))
    managed.promote({"name": "v2"} | candidate)
    managed.edit(candidate=None)
    assert managed.routing.stable.trusted == trusted
