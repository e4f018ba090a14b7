"""For a while after a promotion, a version that fails its users loses them."""

import pytest

from tests.support.lifecycle import POLICY, ManagedRollout, backend, deployed


@pytest.fixture
def promoted():
    managed = ManagedRollout()
    managed.promote(backend("v2"))
    return managed


def serve(managed, failing=0.0, abandoning=0.0, units=100, seconds=1):
    managed.serve_everyone(units, failing, abandoning)
    return managed.look(seconds)


def test_a_bake_that_passes_changes_nothing_else_that_people_see(promoted):
    before, lines = promoted.status.replace(bake=None).public(), len(promoted.history)
    assert promoted.routing.allocation.share == 1
    serve(promoted, failing=0.02, units=2000)
    assert promoted.status.state.bake
    assert promoted.look(seconds=1800).public() == before
    assert (promoted.status.state.bake, promoted.routing.allocation) == (None, None)
    assert len(promoted.history) == lines


@pytest.mark.parametrize("fault", [{"failing": 1}, {"failing": 0.3}, {"abandoning": 1}])
def test_a_breach_returns_everyone_to_the_previous_version_and_lasts(promoted, fault):
    status = serve(promoted, **fault)
    assert (status.phase, promoted.servers) == ("Promoted", {"v1"})
    assert status.warnings[0].startswith("Returning everyone to v1")
    status = serve(promoted)
    assert (status.phase, status.reason, status.serving) == (
        "RolledBack",
        "GuardrailBreached",
        "v1",
    )
    assert status.message.startswith("Rolled back from v2 to v1 after its promotion: ")
    assert (promoted.look(seconds=3600).phase, promoted.servers) == ("RolledBack", {"v1"})


def test_with_no_traffic_to_clear_it_the_suspected_version_is_rolled_back(promoted):
    serve(promoted, failing=1)
    assert promoted.look(seconds=60).phase == "Promoted"
    assert promoted.look(seconds=3600).phase == "RolledBack"


@pytest.mark.parametrize("previous", [{"failing": 1}, {"abandoning": 1}])
def test_a_shared_outage_alerts_goes_back_and_rejects_nothing(promoted, previous):
    serve(promoted, failing=1)
    status = serve(promoted, **previous)
    assert (status.phase, promoted.servers, status.state.rejected) == ("Promoted", {"v2"}, ())
    assert (promoted.history[-1].reason, promoted.history[-1].alert) == ("SharedOutage", True)
    promoted.look(seconds=61)
    assert not serve(promoted).warnings
    serve(promoted, failing=1)
    assert serve(promoted).phase == "RolledBack"


def test_a_bake_goes_on_while_most_of_its_calls_have_not_ended(promoted):
    serve(promoted, units=100)
    assert promoted.look(seconds=1800, in_flight={1: 1700}).state.bake
    assert not promoted.look(in_flight={1: 20}).state.bake


def test_a_few_unlucky_users_are_no_breach(promoted):
    serve(promoted, failing=1, units=4)
    assert promoted.servers == {"v2"}


def test_where_the_previous_version_cannot_serve_a_breach_alerts():
    managed = ManagedRollout(stable=deployed("v1"))
    for name in ("v1", "v2"):
        managed.set_pods(name, desired=2, ready=2)
    managed.promote(deployed("v2"))
    managed.set_pods("v1", ready=0)
    status = serve(managed, failing=1)
    assert (status.phase, managed.servers) == ("Promoted", {"v2"})
    assert (managed.history[-1].reason, managed.history[-1].alert) == ("BakeBreached", True)


def test_nothing_is_scaled_down_during_a_bake():
    managed = ManagedRollout(stable=deployed("v1"), scaleDownAfter="1m")
    for name in ("v1", "v2"):
        managed.set_pods(name, desired=2, ready=2)
    managed.promote(deployed("v2"))
    managed.look(seconds=600)
    assert managed.orders() == {}
    managed.look(seconds=1200)
    assert managed.orders() == {"v1": 0}


def test_a_forced_promotion_is_watched_too():
    managed = ManagedRollout()
    managed.edit(candidate=backend("v2"))
    managed.command(promote={"run": 1, "reason": "urgent"})
    serve(managed, failing=1)
    assert serve(managed).phase == "RolledBack"


def test_a_bake_can_be_turned_off():
    managed = ManagedRollout(POLICY | {"bake": "0s"})
    assert managed.promote(backend("v2")).state.bake is None


def test_a_rollback_or_the_next_run_ends_the_bake(promoted):
    assert promoted.edit(candidate=backend("v3")).state.bake is None
    promoted.run_until(phase="Promoted", serving="v3")
    assert promoted.command(rollback={}).state.bake is None
    assert promoted.servers == {"v2"}


def holding_back():
    guardrails = [POLICY["guardrails"][0] | {"action": "hold"}]
    stages = [{"canary": {"percent": 50}}, {"holdback": {"percent": 10, "duration": "1h"}}]
    managed = ManagedRollout(POLICY | {"guardrails": guardrails, "stages": stages})
    managed.promote(backend("v2"))
    managed.traffic(failing=0.5)
    assert managed.look().reason == "GuardrailHeld"
    return managed


def test_a_holdback_whose_guardrail_holds_ends_on_time_and_says_so():
    status = holding_back().look(seconds=3600)
    assert (status.reason, status.state.run) == ("HoldbackEnded", None)
    assert "still breached: errors rose" in status.message


def test_a_person_can_end_a_holdback():
    managed = holding_back()
    status = managed.command(promote={"run": 1, "reason": "seen enough"})
    assert (status.phase, status.reason, managed.servers) == ("Promoted", "HoldbackEnded", {"v2"})


def test_warnings_stay_with_a_promotion():
    policy = POLICY | {"guardrails": [POLICY["guardrails"][0] | {"baseline": 0.2}]}
    managed = ManagedRollout(policy)
    managed.promote(backend("v2"))
    assert "far from the policy's baseline" in managed.look(seconds=7200).warnings[0]


def test_a_new_candidate_waits_until_a_suspected_version_has_been_judged(promoted):
    serve(promoted, failing=1)
    assert (promoted.edit(candidate=backend("v3")).run, promoted.servers) == (1, {"v1"})
    serve(promoted)
    run = promoted.look().state.run
    assert (run.control.name, run.candidate.name) == ("v1", "v3")
