"""Ready, then shift, confirm, drain, and only then scale down."""

import pytest

from tests.support.lifecycle import World, backend, deployed


@pytest.fixture
def world():
    world = World(stable=deployed("v1"))
    world.set_pods("v1", desired=4, ready=4)
    world.set_pods("v2", desired=1, ready=1)
    world.look()
    return world


def test_a_candidate_gets_no_traffic_before_it_is_ready_and_can_be_rolled_back(world):
    world.set_pods("v2", ready=0)
    world.edit(candidate=deployed("v2"))
    assert (world.look().phase, world.servers) == ("Holding", {"v1"})
    assert world.command(rollback={}).phase == "RolledBack"


def test_a_workload_that_is_applied_after_the_rollout_is_the_same_run(world):
    world.edit(candidate=deployed("v3"))
    world.set_pods("v3", desired=1, ready=1)
    world.run_until(phase="Promoted", run=1)


def test_a_new_pod_template_is_a_new_candidate_and_an_unreadable_one_is_not(world):
    world.edit(candidate=deployed("v2"))
    world.look()
    world.set_pods("v2", problem="the API server is away")
    assert world.look().run == 1
    world.set_pods("v2", problem=None, template="b")
    assert world.look().run == 2


def test_patching_the_old_stables_pods_does_not_revert_a_promotion(world):
    world.promote(deployed("v2"))
    world.set_pods("v1", template="b")
    assert (world.look().phase, world.servers) == ("Promoted", {"v2"})


def test_new_pods_behind_the_serving_version_are_not_run_against_themselves(world):
    world.promote(deployed("v2"))
    world.set_pods("v2", template="b")
    assert world.look().run == 1
    assert "is not tested" in world.status.warnings[0]


def test_an_edited_stable_serves_only_once_it_is_ready(world):
    world.set_pods("v2", ready=0)
    assert (world.edit(stable=deployed("v2")).reason, world.servers) == ("StableNotReady", {"v1"})
    world.set_pods("v2", ready=1)
    assert world.look().serving == "v2"


def test_a_sized_candidate_is_scaled_ahead_of_each_stage_and_of_promotion(world):
    world.set_pods("v2", desired=0, ready=0)
    world.edit(candidate=deployed("v2", replicas=10))
    asked = []
    for _ in range(12):
        share = 1 if world.status.serving == "v2" else world.routing.run.share
        assert world.pods["v2"].ready >= 10 * share
        if replicas := world.orders().get("v2"):
            asked.append(replicas)
            world.set_pods("v2", desired=replicas, ready=replicas)
        world.traffic()
        world.look()
    assert (asked, world.status.phase) == ([1, 5, 10], "Promoted")


def test_a_rolled_back_candidate_is_scaled_down_once_and_only_after_draining(world):
    world.edit(candidate=deployed("v2", replicas=10))
    world.command(rollback={})
    assert (world.orders(drained=False), world.orders()) == ({}, {"v2": 0})
    world.set_pods("v2", desired=0, ready=0)
    world.look()
    world.set_pods("v2", desired=1)
    world.look()
    assert world.orders() == {}


def test_an_autoscalers_workload_is_left_alone(world):
    world.set_pods("v2", autoscaled=True)
    world.promote(deployed("v2", replicas=10))
    assert world.orders() == {}
    world.command(rollback={})
    assert world.orders() == {}


def test_a_workload_that_stable_shares_is_never_scaled_down(world):
    shared = deployed("v1", replicas=4) | {"name": "v2", "body": {"model": "b"}}
    world.edit(candidate=shared)
    world.command(rollback={})
    assert world.orders() == {}


def test_the_previous_stable_keeps_its_pods_unless_the_user_says(world):
    world.promote(deployed("v2"))
    world.look(seconds=86_400)
    assert world.orders() == {}


def test_a_rollback_to_a_scaled_down_version_shifts_as_its_pods_come_up(world):
    world.edit(scaleDownAfter="1h")
    world.promote(deployed("v2"))
    assert world.orders() == {}
    world.look(seconds=3600)
    assert world.orders() == {"v1": 0}
    world.set_pods("v1", desired=0, ready=0)

    world.leave(rollback={})
    assert world.servers == {"v2"}
    assert "waiting" in world.look().message
    assert (world.orders(), world.servers) == ({"v1": 4}, {"v2"})
    world.set_pods("v1", desired=4, ready=1)
    world.look()
    assert (world.routing.allocation.share, world.servers) == (0.25, {"v1", "v2"})
    world.set_pods("v1", ready=4)
    assert (world.look().phase, world.servers, world.orders()) == ("RolledBack", {"v1"}, {})


def test_new_headers_wait_until_the_routers_can_read_them(world):
    world.unready = "routers are restarting to mount a Secret"
    world.edit(stable=deployed("v1") | {"headers": {"x-a": {"secret": {"name": "a", "key": "b"}}}})
    assert (world.routing.stable.backend.headers, world.true_conditions()) == ({}, {"Reconciling"})
    assert world.status.warnings == ("Routers are restarting to mount a Secret.",)
    world.unready = None
    world.look()
    assert "x-a" in world.routing.stable.backend.headers


def test_a_run_that_awaits_only_its_routers_does_not_blame_the_candidate(world):
    world.unready = "The routers are starting."
    status = world.edit(candidate=deployed("v2"))
    assert (status.phase, status.reason) == ("Holding", "AwaitingRouting")
    assert status.message == "Holding before the first stage: the routers are starting."
    world.command(promote={"run": 1, "reason": "now"})
    assert "Ignored promote: the routers are starting." in [e.message for e in world.history]
    assert world.status.serving == "v1"


def test_a_run_with_a_route_opens_with_no_hold():
    world = World(traffic={"httpRoute": {"name": "bot"}}, candidate=backend("v2"))
    assert world.look().phase == "Progressing"
    world.look()
    assert [entry.reason for entry in world.history] == ["RunStarted", "StageStarted"]
