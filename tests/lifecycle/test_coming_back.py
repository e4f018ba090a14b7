"""A version that comes straight back goes on where it was, unless it was rolled back."""

import pytest

from rampgate.lifecycle import rejections
from rampgate.lifecycle.checkpoints import UNDO_SECONDS
from rampgate.routing import routing_of
from tests.released.release import assert_released_router_accepts
from tests.support.commands import outcome
from tests.support.lifecycle import POLICY, ManagedRollout, backend, deployed

V1, V2 = backend("v1", systemPrompt="Be kind."), backend("v2", systemPrompt="Be brief.")
HALVES = {
    "no candidate": [{"candidate": None}],
    "half a candidate": [{"candidate": backend("v2", systemPrompt="Be")}],
    "half a stable": [{"stable": backend("v1"), "candidate": None}],
    "three parts": [{"candidate": None}, {"candidate": backend("v2")}],
}
HOLDBACK = POLICY | {
    "stages": [{"canary": {"percent": 50}}, {"holdback": {"percent": 5, "duration": "1h"}}]
}


def at_half():
    stages = [{"canary": {"percent": 10}}, {"canary": {"percent": 50, "duration": "1h"}}]
    managed = ManagedRollout(POLICY | {"stages": stages}, stable=V1, candidate=V2)
    managed.look()
    while managed.routing.run.share < 0.5:
        managed.traffic()
        managed.look()
    return managed


def save_in_parts(managed, halves):
    whole = managed.rollout
    for half in HALVES[halves]:
        managed.edit(**half)
    return managed.edit(**whole)


@pytest.mark.parametrize("halves", HALVES)
def test_a_run_keeps_its_salt_stage_and_evidence(halves):
    managed = at_half()
    before, allocation = managed.status, managed.routing.allocation
    after = save_in_parts(managed, halves)
    assert managed.routing.allocation == allocation
    assert (after.run, after.stage.index, after.previous) == (1, 1, None)
    assert after.state.run.id == before.state.run.id
    assert after.metrics[0].candidate.units == before.metrics[0].candidate.units > 0
    managed.look(3600)
    managed.run_until(phase="Promoted", run=1)
    last = max(entry.run for entry in managed.history)
    assert managed.edit(candidate=backend("v3")).run == last + 1


@pytest.mark.parametrize("policy", [POLICY, HOLDBACK])
@pytest.mark.parametrize("halves", HALVES)
def test_a_promotion_keeps_its_bake_its_holdback_and_its_rollback(policy, halves):
    managed = ManagedRollout(policy, stable=V1)
    managed.promote(V2)
    revision = managed.routing.revision
    after = save_in_parts(managed, halves)
    assert (after.phase, after.run, managed.routing.revision) == ("Promoted", 1, revision)
    assert managed.true_conditions() == {"Ready", "Promoted"}
    managed.command(rollback={})
    assert managed.routing.stable.backend.system_prompt == "Be kind."


def test_half_a_rejected_stable_does_not_go_on_serving():
    managed = ManagedRollout(stable=V1)
    managed.promote(V2)
    managed.edit(stable=V2, candidate=None)
    managed.command(rollback={"to": "v1"})
    managed.edit(stable=backend("v2"))
    assert managed.edit(stable=V2).serving == "v1"


def test_released_routers_follow_each_step():
    managed = at_half()
    statuses = [managed.command(veto={}), managed.edit(candidate=None), managed.edit(candidate=V2)]
    revisions = [routing_of(status).revision for status in statuses]
    assert assert_released_router_accepts(*statuses) == revisions


def test_one_that_comes_back_late_starts_afresh():
    managed = at_half()
    managed.edit(candidate=None)
    managed.look(UNDO_SECONDS + 1)
    status = managed.edit(candidate=V2)
    assert (status.run, status.stage.index, status.state.checkpoints) == (2, 0, ())


@pytest.mark.parametrize(("verb", "reason"), [("rollback", "ManualRollback"), ("veto", "Vetoed")])
def test_a_command_reaches_a_candidate_that_is_missing_for_a_moment(verb, reason):
    managed = at_half()
    seen = managed.status
    managed.edit(candidate=None)
    assert outcome(managed, verb, seen) == "applied"
    status = managed.edit(candidate=V2)
    assert (status.run, status.reason) == (1, reason)


def test_its_pods_are_kept_meanwhile_and_users_return_only_to_ready_ones():
    managed = ManagedRollout(candidate=deployed("v2", replicas=2))
    managed.set_pods("v2", desired=2, ready=2)
    managed.look()
    salt = managed.routing.run.salt
    managed.set_pods("v2", template="b", ready=0)
    managed.look()
    managed.set_pods("v2", template="a")
    assert (managed.look().reason, managed.servers) == ("AwaitingCapacity", {"v1"})
    assert managed.orders() == {}
    managed.set_pods("v2", ready=2)
    assert (managed.look().run, managed.routing.run.salt) == (1, salt)

    managed.edit(candidate=None)
    assert managed.orders() == {}
    managed.look(UNDO_SECONDS + 1)
    assert managed.orders() == {"v2": 0}


@pytest.mark.parametrize("place", ["candidate", "stable", "passthrough"])
@pytest.mark.parametrize(
    "again", [deployed("v2") | {"name": "v2b"}, backend("v2"), backend("v2") | {"name": "v2b"}]
)
def test_a_rolled_back_workload_is_known_under_any_name(place, again):
    managed = ManagedRollout(candidate=deployed("v2"))
    managed.set_pods("v2", desired=1, ready=1)
    managed.look()
    managed.command(rollback={})
    managed.edit(**{"candidate": None, place: again})
    assert (managed.servers, managed.status.state.passthrough) == ({"v1"}, None)
    if place != "passthrough":
        assert outcome(managed, "retry") == "applied"
        assert managed.servers == {"v1", again["name"]}


def test_new_pods_or_a_header_under_a_new_name_make_a_new_version():
    managed = ManagedRollout(candidate=deployed("v2"))
    managed.set_pods("v2", desired=1, ready=1)
    managed.look()
    managed.command(rollback={})
    managed.set_pods("v2", template="b")
    assert managed.look().run == 2
    managed.command(rollback={})
    other = deployed("v2") | {"name": "v3", "headers": {"x-model": "large"}}
    assert managed.edit(candidate=other).run == 3


def test_a_version_rejected_by_the_first_release_is_known_under_a_new_name():
    managed = ManagedRollout(candidate=deployed("v2"))
    managed.set_pods("v2", desired=1, ready=1)
    identity = managed.look().state.run.candidate.identity
    state = managed.command(rollback={}).state
    managed.status = managed.status.replace(state=state.replace(rejected=(identity,)))
    managed.look()
    assert managed.edit(candidate=deployed("v2") | {"name": "v2b"}).reason == "CandidateRejected"


def test_with_no_workload_a_new_name_says_that_the_model_was_mended():
    managed = ManagedRollout(candidate=V2)
    managed.look()
    managed.command(rollback={})
    assert managed.edit(candidate=V2 | {"name": "v2b"}).run == 2
    assert managed.edit(candidate=V2).reason == "CandidateRejected"


def test_no_number_of_rollbacks_revives_an_earlier_one(monkeypatch):
    monkeypatch.setattr(rejections, "LISTED_MARKS", 6)
    managed = ManagedRollout()
    for number in range(2, 40):
        assert managed.edit(candidate=backend(f"v{number}")).run == number - 1
        managed.command(rollback={})
    assert len(managed.status.state.rejected) == 6
    for number in range(2, 39):
        assert managed.edit(candidate=backend(f"v{number}")).reason == "CandidateRejected"
    managed.edit(candidate=backend("v2"))
    assert outcome(managed, "retry") == "applied"
    managed.edit(candidate=None)
    managed.look(UNDO_SECONDS + 1)
    managed.edit(candidate=backend("v2"))
    assert managed.servers == {"v1", "v2"}
    managed.command(rollback={})
    managed.edit(candidate=backend("v3"))
    managed.edit(candidate=backend("v2"))
    assert managed.servers == {"v1"}
