"""Traffic goes only where it can be served, and Ready means that clients are answered."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rampgate.lifecycle.command_queue import result_of, with_commands
from rampgate.lifecycle.commands import available
from rampgate.spec.status import CommandSet, Rollback
from tests.support.lifecycle import POLICY, deployed
from tests.support.outages import WatchedRollout, promoted
from tests.support.sizing import SizedRollout

OUTAGE = ("Unavailable", "ClientsFailing", "FailedOver", "Recovered")
LASTING = POLICY | {"stages": [{"canary": {"percent": 20, "duration": "1h"}}]}
SHADOWED = POLICY | {"stages": [{"shadow": {"percent": 100, "duration": "1h"}}, *POLICY["stages"]]}


def served(name):
    return {"name": name, "service": {"name": name}}


def running(policy):
    watched = WatchedRollout(policy, candidate=deployed("v2")).up("v1", "v2")
    watched.wait(2)
    return watched


# The serving version is lost.


def test_a_deleted_version_that_the_spec_has_dropped_gives_way_for_good():
    watched = promoted("v2")
    watched.delete("v2")
    status = watched.edit(candidate=None)
    assert (watched.servers, status.serving, watched.ready) == ({"v1"}, "v1", False)
    status = watched.wait(20)
    assert (status.phase, status.reason, status.outage) == ("RolledBack", "ServingDeleted", None)
    assert (watched.servers, watched.true_conditions()) == ({"v1"}, {"Ready"})
    watched.up("v2")
    assert watched.edit(candidate=deployed("v2")).run == 2


def test_the_latest_version_stands_in_and_a_revert_goes_to_the_one_that_it_names():
    watched = promoted("v2", "v3")
    watched.crash("v3")
    assert watched.look().serving == "v2"
    watched.delete("v3")
    watched.edit(candidate=None)
    assert watched.wait(20).state.serving.name == "v1"


def test_a_new_candidate_that_replaced_the_promoted_one_runs_against_what_is_left():
    watched = promoted("v2").up("v3")
    watched.delete("v2")
    watched.edit(candidate=deployed("v3"))
    assert watched.servers == {"v1"}
    run = watched.wait(20).state.run
    assert (run.control.name, run.candidate.name, watched.servers) == ("v1", "v3", {"v1", "v3"})


def test_the_version_to_go_back_to_is_scaled_up_first():
    watched = promoted("v2", scaleDownAfter="1s")
    watched.wait(2)
    watched.up("v1", pods=0).delete("v2")
    watched.edit(candidate=None)
    assert "rollback --to v1" in watched.wait(5).message
    watched.wait(6)
    assert watched.orders() == {"v1": 2}
    watched.set_pods("v1", desired=2, ready=1)
    watched.look()
    assert watched.servers == {"v1"}
    watched.up("v1").wait(10)
    assert (watched.status.state.serving.name, watched.ready) == ("v1", True)


def test_an_object_that_is_being_replaced_does_not_undo_a_promotion():
    watched = promoted("v2")
    watched.delete("v2")
    watched.edit(candidate=None)
    watched.wait(5)
    watched.up("v2").wait(20)
    assert (watched.servers, watched.true_conditions()) == ({"v2"}, {"Ready", "Promoted"})


def test_the_last_healthy_pods_are_kept_and_serve():
    watched = promoted("v2", scaleDownAfter="1m")
    watched.crash("v2")
    status = watched.wait(120)
    assert (watched.servers, watched.orders(), status.reason) == ({"v1"}, {}, "FailedOver")
    assert "Deployment v2 has no ready pod (CrashLoopBackOff)" in status.message
    assert (watched.true_conditions(), watched.told()) == ({"Stalled"}, ["FailedOver"])
    watched.up("v2").wait(3)
    assert (watched.servers, watched.orders()) == ({"v1"}, {})
    watched.wait(5)
    assert (watched.servers, watched.orders()) == ({"v2"}, {"v1": 0})
    assert watched.told(*OUTAGE) == ["FailedOver", "Recovered"]


def test_one_pod_of_many_does_not_take_everyone_back():
    watched = promoted("v2")
    watched.crash("v2")
    watched.look()
    watched.set_pods("v2", desired=10, ready=1)
    watched.wait(60)
    assert watched.servers == {"v1"}
    watched.wait(65)
    assert watched.servers == {"v2"}


def test_a_stand_in_that_is_lost_gives_the_users_back_at_once():
    watched = promoted("v2")
    watched.crash("v2")
    watched.look()
    watched.up("v2").crash("v1")
    watched.look()
    assert watched.servers == {"v2"}


def test_a_crash_loop_pages_a_few_times_and_then_stays_failed_over():
    watched = promoted("v2")
    for _ in range(12):
        watched.crash("v2")
        watched.wait(10)
        watched.up("v2").wait(30)
    assert watched.told() == ["FailedOver"] * 4
    assert watched.servers == {"v1"}


def test_a_rolled_back_version_never_stands_in():
    watched = promoted("v2")
    watched.command(rollback={})
    watched.crash("v1")
    status = watched.wait(5)
    assert (watched.servers, status.reason, watched.ready) == ({"v1"}, "Unavailable", False)


def test_stable_at_zero_is_not_ready_and_a_moment_of_it_pages_nobody():
    watched = promoted()
    watched.up("v1", pods=0).look()
    assert watched.true_conditions() == {"Reconciling"}
    watched.up("v1").look()
    assert (watched.ready, watched.told()) == (True, [])
    watched.wait(10)
    status = watched.up("v1", pods=0).wait(60)
    assert "v1 cannot serve: Deployment v1 is scaled to zero" in status.message
    assert (watched.true_conditions(), watched.told()) == ({"Stalled"}, ["Unavailable"])


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        ({}, "the Service v1 has no ready endpoint"),
        ({"missing_services": {"v1"}}, "the Service v1 does not exist"),
        ({"no_router": "no router pod is ready"}, "no router pod is ready"),
    ],
)
def test_a_service_that_leads_nowhere_is_an_outage(seen, cause):
    watched = WatchedRollout(stable=served("v1"))
    watched.endpoints["v1"] = ["a"]
    watched.look()
    assert watched.ready
    watched.endpoints["v1"], watched.seen = [], seen
    assert cause in watched.look().outage.message
    assert not watched.ready


def test_ready_endpoints_outrank_a_workload_that_is_gone():
    watched = WatchedRollout(stable=served("v1") | {"workload": {"name": "v1"}})
    watched.endpoints["v1"] = ["a"]
    watched.delete("v1")
    assert (watched.wait(5).outage, watched.ready) == (None, True)


def test_a_revision_that_gave_its_pods_to_a_stand_in_gets_its_users_back_with_them():
    sized = SizedRollout(POLICY | {"bake": "0s"}, maxSurge=1, scaleDownAfter="1h")
    sized.push("v2")
    sized.until(lambda: sized.status.phase == "Promoted" and sized.sizes == {"v1": 1, "v2": 4})
    lost = sized.revisions["v2"]
    lost.trouble, lost.ready, lost.starting = "OOMKilled", 0, 4
    sized.until(lambda: sized.revisions["v1"].ready == 4)
    assert sized.shares == {"v1": 1}
    lost.trouble = None
    sized.until(lambda: "v2" in sized.shares)
    assert sized.shares == {"v1": 0.75, "v2": 0.25}
    sized.until(lambda: sized.shares == {"v2": 1})
    assert sized.most_pods == 5


def test_replicas_of_zero_page_nobody_unless_clients_fail():
    sized = SizedRollout()
    for replicas in (0, 4):
        sized.edit(replicas=replicas)
        for _ in range(5):
            sized.step()
        assert (sized.status.outage, sized.true_conditions()) == (None, {"Reconciling"})
    sized.settle()
    assert sized.true_conditions() == {"Ready"}
    sized.revisions["v1"].ready = 0
    assert sized.step().outage.reason == "Unavailable"


# In a run.


def test_a_candidate_that_users_have_met_stands_in_and_is_not_promoted():
    watched = running(POLICY)
    watched.traffic(units=5000)
    watched.crash("v1")
    status = watched.wait(60)
    assert (watched.servers, status.phase, status.stage.index) == ({"v2"}, "Holding", 0)
    assert watched.command(rollback={}).results[-1].outcome == "refused"
    watched.command(pause={})
    assert watched.servers == {"v2"}
    watched.command(resume={})
    watched.up("v1").run_until(phase="Promoted")


@pytest.mark.parametrize(("policy", "hold"), [(SHADOWED, None), (LASTING, "veto")])
def test_one_that_is_in_shadow_or_vetoed_does_not(policy, hold):
    watched = running(policy)
    if hold:
        watched.command(**{hold: {}})
    watched.crash("v1")
    assert watched.wait(5).outage.reason == "Unavailable"
    assert watched.status.serving == "v1"


def test_a_restore_with_a_stale_spec_serves_what_can_serve():
    watched = WatchedRollout(SHADOWED, candidate=deployed("v2")).up("v2").up("v1", pods=0)
    status = watched.wait(30)
    assert (watched.servers, watched.ready) == ({"v2"}, False)
    assert "spec.stable is stale: name v2 there" in status.warnings[0]
    watched.edit(stable=deployed("v2"), candidate=None)
    watched.wait(10)
    assert (watched.servers, watched.ready) == ({"v2"}, True)


def test_a_first_version_that_is_starting_is_awaited_until_clients_fail():
    watched = WatchedRollout(SHADOWED, candidate=deployed("v2")).up("v1", "v2")
    watched.set_pods("v1", ready=0)
    status = watched.wait(30)
    assert (watched.servers, status.state.run.entered_at, watched.told()) == ({"v1"}, None, [])
    watched.answers("v1", failed=20)
    watched.look()
    assert watched.servers == {"v2"}


def test_a_stable_whose_service_adopt_has_yet_to_make_is_not_taken_for_stale():
    watched = WatchedRollout(stable=served("v1"), candidate=served("v2"))
    watched.endpoints["v2"], watched.seen = ["b"], {"missing_services": {"v1"}}
    watched.wait(10)
    assert (watched.servers, watched.told()) == ({"v1"}, [])


def test_a_slow_starter_with_only_a_service_is_awaited():
    watched = WatchedRollout(LASTING, stable=served("v1"), candidate=served("v2"))
    watched.endpoints = {"v1": ["a"], "v2": []}
    assert "Service v2 has no ready endpoint" in watched.wait(5).message
    assert watched.servers == {"v1"}
    watched.endpoints["v2"] = ["b"]
    watched.look()
    assert watched.servers == {"v1", "v2"}


def test_evidence_from_shared_pods_promotes_nothing():
    watched = WatchedRollout(stable=served("v1"), candidate=served("v2"))
    watched.endpoints = {"v1": ["a"], "v2": ["b"]}
    watched.run_until(reason="StageStarted")
    watched.endpoints["v1"] = ["a", "b"]
    watched.traffic(units=5000)
    watched.wait(3)
    assert (watched.servers, watched.told("ArmsMixed")) == ({"v1"}, ["ArmsMixed"])
    watched.endpoints["v1"] = ["a"]
    status = watched.wait(10)
    assert (status.run, status.stage.index, status.metrics[0].candidate.units) == (2, 0, 0)


# Requests fail.


def test_failing_clients_are_told_of_once_and_again_when_it_has_passed():
    watched = promoted("v2")
    watched.answers("v2", failed=90, answered=10)
    status = watched.wait(60)
    assert status.message.startswith("Clients' requests are failing: v2 gave a 5xx or no answer")
    assert (watched.servers, watched.true_conditions()) == ({"v2"}, {"Stalled"})
    watched.answers("v2", answered=100)
    assert watched.look().outage.reason == "Recovering"
    watched.wait(5)
    assert watched.true_conditions() == {"Ready", "Promoted"}
    assert watched.told(*OUTAGE) == ["ClientsFailing", "Recovered"]


def test_a_failing_candidate_is_left_to_its_guardrails():
    watched = running(LASTING)
    watched.answers("v2", failed=50)
    assert watched.wait(5).outage.reason == "ClientsFailing"
    watched.traffic(failing=1)
    status = watched.look()
    assert (status.reason, status.outage) == ("GuardrailBreached", None)
    assert watched.told() == ["GuardrailBreached"]


def test_a_failing_stable_is_no_good_target():
    watched = running(LASTING)
    watched.answers("v1", failed=50)
    status = watched.wait(4)
    assert (status.rollback_target.name, status.rollback_target.can_serve) == ("v1", False)
    assert watched.told() == ["ClientsFailing"]


# Rollbacks.


def sent(watched, **fields):
    """What the sender of a rollback is told, with no controller."""
    given = CommandSet(rollback=Rollback(id="1", **fields))
    return result_of(watched.status.replace(commands=with_commands(watched.status, given)), "1")


def test_a_rollback_to_a_deleted_version_is_refused_with_the_choices():
    watched = promoted("v2", "v3")
    assert watched.status.rollback_target.dump() == {"name": "v2", "canServe": True}
    watched.delete("v2")
    status = watched.look()
    assert (status.rollback_target.can_serve, watched.ready) == (False, True)
    assert "rollback" not in available(status)
    assert "v2 does not exist. You can return to v1 with --to" in sent(watched).message
    assert {sent(watched, to="v1").outcome, sent(watched, force=True).outcome} == {"waiting"}

    watched.leave(rollback={})
    assert watched.servers == {"v3"}
    assert (watched.look().results[-1].outcome, watched.servers) == ("refused", {"v3"})
    watched.command(rollback={"to": "v1"})
    assert watched.servers == {"v1"}


def test_a_rollback_keeps_the_stand_in():
    watched = promoted("v2")
    watched.crash("v2")
    watched.look()
    watched.command(rollback={})
    watched.up("v2").wait(20)
    assert (watched.servers, watched.status.phase) == ({"v1"}, "RolledBack")


def test_ending_a_run_sends_nobody_to_a_stable_that_cannot_serve():
    watched = promoted("v2").up("v3")
    watched.edit(candidate=deployed("v3"))
    watched.crash("v2")
    watched.look()
    watched.leave(rollback={})
    assert watched.servers == {"v1"}
    assert (watched.look().phase, watched.servers) == ("RolledBack", {"v1"})


def test_a_breach_in_a_holdback_does_not_return_to_a_deleted_version():
    held_back = [*POLICY["stages"], {"holdback": {"percent": 10, "duration": "1h"}}]
    watched = promoted("v2", policy=POLICY | {"stages": held_back})
    watched.delete("v1")
    watched.traffic(failing=0.5)
    assert (watched.look().reason, watched.status.serving) == ("GuardrailHeld", "v2")
    assert watched.up("v1").look().phase == "RolledBack"


# An edit of the serving pods.


@pytest.mark.parametrize("ending", ["undone", "accepted", "replaced"])
def test_an_edit_of_the_serving_pods_is_neither_ready_nor_promoted(ending):
    watched = promoted("v2")
    watched.set_pods("v2", template="edited", ready=0, rolling=2)
    assert (watched.look().reason, watched.servers) == ("ServingEdited", {"v2"})
    watched.set_pods("v2", ready=2, rolling=0)
    watched.wait(30)
    assert (watched.true_conditions(), watched.told()) == ({"Stalled"}, ["ServingEdited"])
    if ending == "undone":
        watched.up("v2").look()
    elif ending == "accepted":
        watched.command(promote={"run": 1, "reason": "more memory"})
    else:
        watched.up("v3").promote(deployed("v3"))
    assert watched.true_conditions() == {"Ready", "Promoted"}


EVENTS = st.tuples(
    st.sampled_from(["up", "crash", "delete", "rollback", "wait"]), st.sampled_from("123")
)


@pytest.fixture(scope="module")
def three_versions():
    return promoted("v2", "v3")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(EVENTS, max_size=12))
def test_no_user_is_sent_to_a_dead_version_while_a_good_one_is_up(three_versions, events):
    watched = copy.copy(three_versions)
    watched.pods, watched.history = dict(watched.pods), []
    for event, number in events:
        name = f"v{number}"
        if event == "rollback":
            watched.command(rollback={"to": name})
        elif event == "wait":
            watched.look(seconds=4 * int(number))
        else:
            getattr(watched, event)(name)
        state = watched.look().state
        good = {v.name for v in (state.serving, *state.earlier) if v.identity not in state.rejected}
        alive = {each for each in good if watched.pods[each].ready}
        assert watched.servers <= (alive or good)
        assert alive or not watched.ready
