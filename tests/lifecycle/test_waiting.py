"""Runs that wait: for the candidate's pods, or for a suspension to end."""

from rampgate.lifecycle.commands import available
from tests.support.lifecycle import POLICY, ManagedRollout, backend, deployed
from tests.support.sizing import SizedRollout

CRASH = "pod v2-a is in CrashLoopBackOff: container model exited with code 1 (Error)"


def with_candidate(pods, spec=None, **workload):
    managed = ManagedRollout(stable=deployed("v1"), **(spec or {}))
    managed.set_pods("v1", desired=10, ready=10)
    managed.set_pods("v2", **pods)
    managed.edit(candidate=deployed("v2", **workload))
    return managed


def looks(managed, count=8, seconds=1):
    for _ in range(count):
        managed.traffic()
        managed.look(seconds)
    return managed.status


def test_a_crash_loop_is_named_and_ends_the_run_at_the_progress_deadline():
    managed = with_candidate({"desired": 1, "trouble": CRASH})
    status = managed.look(seconds=1790)
    assert (status.phase, CRASH[1:] in status.message) == ("Holding", True)
    status = managed.look(seconds=10)
    assert (status.phase, status.reason) == ("Stopped", "ProgressDeadlineExceeded")
    assert f"v2 was not ready within 30m: {CRASH}" in status.message
    assert (managed.history[-1].alert, managed.true_conditions()) == (True, {"Stalled"})
    assert managed.look().run == 1
    assert managed.command(retry={"run": 1}).run == 2


def test_a_fix_that_is_pushed_late_has_the_whole_deadline():
    managed = with_candidate({"desired": 1, "trouble": CRASH})
    managed.set_pods("v2", template="b")
    managed.look(seconds=1790)
    assert managed.look(seconds=60).phase == "Holding"


def test_a_revision_that_never_starts_is_scaled_away():
    sized = SizedRollout(progressDeadline="1m", maxSurge=1)
    sized.push("v2", trouble=CRASH)
    sized.step()
    assert sized.step(seconds=60).reason == "ProgressDeadlineExceeded"
    assert (sized.sizes, sized.shares) == ({"v1": 4}, {"v1": 1})


def test_a_workload_that_never_appears_ends_the_run_too():
    managed = ManagedRollout(candidate=deployed("v2"))
    managed.look()
    assert "within 30m: it does not exist" in managed.look(seconds=1800).message


def test_each_new_pod_starts_the_clock_again_and_one_that_comes_and_goes_does_not():
    managed = with_candidate({"desired": 100})
    for ready in (1, 2, 3, 2):
        managed.set_pods("v2", ready=ready)
        assert managed.look(seconds=1000).phase == "Holding"
    managed.set_pods("v2", ready=3)
    assert "3 of its 100 pods are ready" in managed.look(seconds=1000).message


def test_waiting_for_other_pods_to_stop_is_not_the_candidates_fault():
    sized = SizedRollout(maxSurge=1)
    sized.revisions["v1"].stopping = 1
    sized.push("v2")
    status = sized.step(seconds=3600)
    assert (status.phase, "Under maxSurge" in status.message) == ("Holding", True)


def test_a_candidate_with_an_autoscaler_and_one_of_ten_pods_ready_has_a_tenth():
    managed = with_candidate({"desired": 10, "ready": 1, "autoscaled": True})
    assert looks(managed).reason == "AwaitingCapacity"
    assert managed.routing.run.share == 0.1
    managed.set_pods("v2", ready=10)
    assert (looks(managed).phase, managed.orders()) == ("Promoted", {})


def test_so_has_one_with_no_autoscaler_and_no_declared_size():
    managed = with_candidate({"desired": 10, "ready": 1})
    assert (looks(managed).reason, managed.routing.run.share) == ("AwaitingCapacity", 0.1)


def test_an_autoscaler_that_awaits_load_is_given_it_in_steps():
    managed = with_candidate({"desired": 1, "ready": 1, "autoscaled": True})
    assert (looks(managed).stage.percent, managed.orders()) == (10, {})
    assert managed.look(seconds=120).stage.percent == 20
    managed.set_pods("v2", desired=3)
    assert looks(managed, seconds=120).stage.percent == 20
    managed.set_pods("v2", ready=3)
    assert managed.look().stage.percent == 30
    assert looks(managed, seconds=120).phase == "Promoted"


def test_no_run_starts_while_the_rollout_is_suspended():
    managed = ManagedRollout(suspend=True)
    managed.look()
    assert managed.true_conditions() == {"Ready"}
    status = managed.edit(candidate=backend("v2"))
    assert (status.run, status.reason, managed.true_conditions()) == (
        0,
        "Suspended",
        {"Reconciling"},
    )
    assert managed.command(retry={"run": 0}).results[-1].outcome == "refused"
    assert managed.edit(suspend=None).run == 1


def test_a_suspended_run_stays_where_it_is_and_its_deadline_stands_still():
    managed = ManagedRollout(POLICY | {"deadline": "1h"}, candidate=backend("v2"))
    managed.look()
    managed.edit(suspend=True)
    status = looks(managed, seconds=3600)
    assert (status.phase, status.reason, status.stage.percent) == ("Holding", "Suspended", 10)
    managed.command(resume={}, promote={"run": 1, "reason": "now"})
    assert (managed.status.reason, managed.status.serving) == ("Suspended", "v1")
    assert "suspended" in managed.status.results[-1].message
    managed.edit(suspend=None)
    managed.run_until(phase="Promoted", run=1)


def test_guardrails_and_rollback_act_while_suspended_and_a_retry_waits():
    managed = ManagedRollout(candidate=backend("v2"))
    managed.look()
    managed.edit(suspend=True)
    assert available(managed.status)[0] == "rollback"
    managed.traffic(failing=0.5)
    assert (managed.look().reason, available(managed.status)) == ("GuardrailBreached", [])
    managed.command(retry={"run": 1})
    assert managed.edit(suspend=None).phase == "RolledBack"


def test_a_suspension_stops_a_ramp_and_the_progress_deadline():
    sized = SizedRollout(POLICY | {"stages": [{"canary": {"percent": 50}}]}, maxSurge=1)
    sized.push("v2")
    sized.tick()
    sized.edit(suspend=True)
    sized.settle()
    assert (sized.step(seconds=7200).reason, sized.shares["v2"]) == ("Suspended", 0.25)


def test_a_holdback_outlasts_its_time_while_suspended():
    stages = [*POLICY["stages"], {"holdback": {"percent": 10, "duration": "1h"}}]
    managed = ManagedRollout(POLICY | {"stages": stages})
    managed.promote(backend("v2"))
    managed.edit(suspend=True)
    managed.look(seconds=7200)
    assert managed.servers == {"v1", "v2"}
    managed.edit(suspend=None)
    assert managed.servers == {"v2"}
