"""Ready, then shift, confirm, drain, and only then scale down."""

import pytest

from tests.support.lifecycle import ManagedRollout, backend, deployed


@pytest.fixture
def managed():
    managed = ManagedRollout(stable=deployed("v1"))
    managed.set_pods("v1", desired=4, ready=4)
    managed.set_pods("v2", desired=1, ready=1)
    managed.look()
    return managed


def test_a_candidate_gets_no_traffic_before_it_is_ready_and_can_be_rolled_back(managed):
    managed.set_pods("v2", ready=0)
    managed.edit(candidate=deployed("v2"))
    assert (managed.look().phase, managed.servers) == ("Holding", {"v1"})
    assert managed.command(rollback={}).phase == "RolledBack"


def test_a_workload_that_is_applied_after_the_rollout_is_the_same_run(managed):
    managed.edit(candidate=deployed("v3"))
    managed.set_pods("v3", desired=1, ready=1)
    managed.run_until(phase="Promoted", run=1)


def test_a_new_pod_template_is_a_new_candidate_and_an_unreadable_one_is_not(managed):
    managed.edit(candidate=deployed("v2"))
    managed.look()
    managed.set_pods("v2", problem="the API server is away")
    assert managed.look().run == 1
    managed.set_pods("v2", problem=None, template="b")
    assert managed.look().run == 2


def test_patching_the_old_stables_pods_does_not_revert_a_promotion(managed):
    managed.promote(deployed("v2"))
    managed.set_pods("v1", template="b")
    assert (managed.look().phase, managed.servers) == ("Promoted", {"v2"})


def test_new_pods_behind_the_serving_version_are_not_run_against_themselves(managed):
    managed.promote(deployed("v2"))
    managed.set_pods("v2", template="b")
    assert managed.look().run == 1
    assert "is not tested" in managed.status.warnings[0]


def test_an_edited_stable_serves_only_once_it_is_ready(managed):
    managed.set_pods("v2", ready=0)
    assert (managed.edit(stable=deployed("v2")).reason, managed.servers) == (
        "StableNotReady",
        {"v1"},
    )
    managed.set_pods("v2", ready=1)
    assert managed.look().serving == "v2"


def test_a_sized_candidate_is_scaled_ahead_of_each_stage_and_of_promotion(managed):
    managed.set_pods("v2", desired=0, ready=0)
    managed.edit(candidate=deployed("v2", replicas=10))
    asked = []
    for _ in range(12):
        share = 1 if managed.status.serving == "v2" else managed.routing.run.share
        assert managed.pods["v2"].ready >= 10 * share
        if replicas := managed.orders().get("v2"):
            asked.append(replicas)
            managed.set_pods("v2", desired=replicas, ready=replicas)
        managed.traffic()
        managed.look()
    assert (asked, managed.status.phase) == ([1, 5, 10], "Promoted")


def test_a_rolled_back_candidate_is_scaled_down_once_and_only_after_draining(managed):
    managed.edit(candidate=deployed("v2", replicas=10))
    managed.command(rollback={})
    assert (managed.orders(drained=False), managed.orders()) == ({}, {"v2": 0})
    managed.set_pods("v2", desired=0, ready=0)
    managed.look()
    managed.set_pods("v2", desired=1)
    managed.look()
    assert managed.orders() == {}


def test_an_autoscalers_workload_is_left_alone(managed):
    managed.set_pods("v2", autoscaled=True, desired=10, ready=10)
    managed.promote(deployed("v2", replicas=10))
    assert managed.orders() == {}
    managed.command(rollback={})
    assert managed.orders() == {}


def test_a_workload_that_stable_shares_is_never_scaled_down(managed):
    shared = deployed("v1", replicas=4) | {"name": "v2", "body": {"model": "b"}}
    managed.edit(candidate=shared)
    managed.command(rollback={})
    assert managed.orders() == {}


def test_the_previous_stable_keeps_its_pods_unless_the_user_says(managed):
    managed.promote(deployed("v2"))
    managed.look(seconds=86_400)
    assert managed.orders() == {}


def test_a_rollback_to_a_scaled_down_version_shifts_as_its_pods_come_up(managed):
    managed.edit(scaleDownAfter="1h")
    managed.promote(deployed("v2"))
    assert managed.orders() == {}
    managed.look(seconds=3600)
    assert managed.orders() == {"v1": 0}
    managed.set_pods("v1", desired=0, ready=0)

    managed.leave(rollback={})
    assert managed.servers == {"v2"}
    assert "waiting" in managed.look().message
    assert (managed.orders(), managed.servers) == ({"v1": 4}, {"v2"})
    managed.set_pods("v1", desired=4, ready=1)
    managed.look()
    assert (managed.routing.allocation.share, managed.servers) == (0.25, {"v1", "v2"})
    managed.set_pods("v1", ready=4)
    assert (managed.look().phase, managed.servers, managed.orders()) == ("RolledBack", {"v1"}, {})


def test_new_headers_wait_until_the_routers_can_read_them(managed):
    managed.unready = "routers are restarting to mount a Secret"
    managed.edit(
        stable=deployed("v1") | {"headers": {"x-a": {"secret": {"name": "a", "key": "b"}}}}
    )
    assert (managed.routing.stable.backend.headers, managed.true_conditions()) == (
        {},
        {"Reconciling"},
    )
    assert managed.status.warnings == ("Routers are restarting to mount a Secret.",)
    managed.unready = None
    managed.look()
    assert "x-a" in managed.routing.stable.backend.headers


def test_a_run_that_awaits_only_its_routers_does_not_blame_the_candidate(managed):
    managed.unready = "the routers are starting"
    status = managed.edit(candidate=deployed("v2"))
    assert (status.phase, status.reason) == ("Holding", "AwaitingRouting")
    assert status.message == "Holding before the first stage: the routers are starting."
    managed.command(promote={"run": 1, "reason": "now"})
    assert "Ignored promote: the routers are starting." in [e.message for e in managed.history]
    assert managed.status.serving == "v1"


def test_a_run_with_a_route_opens_with_no_hold():
    managed = ManagedRollout(traffic={"httpRoute": {"name": "bot"}}, candidate=backend("v2"))
    assert managed.look().phase == "Progressing"
    managed.look()
    assert [entry.reason for entry in managed.history] == ["RunStarted", "StageStarted"]


def test_a_version_that_was_rolled_back_stays_out_when_an_upgrade_hashes_it_anew(managed):
    managed.edit(candidate=deployed("v2"))
    managed.command(rollback={})
    managed.set_pods("v2", template="with its transformer", former_template="a")
    assert (managed.look().phase, managed.status.run) == ("RolledBack", 1)
    managed.command(retry={"run": 1})
    managed.run_until(phase="Promoted", serving="v2")
