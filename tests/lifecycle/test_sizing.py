"""Revisions are sized to their users, and under `maxSurge` users follow the pods."""

import math
import random

import pytest

from rampgate.errors import UserError
from rampgate.routing import awaiting_pods, bucket
from rampgate.spec.status import Status
from tests.support.lifecycle import POLICY
from tests.support.sizing import ReplicaSet, SizedRollout


def plan(*stages, **fields):
    named = [{"canary": {"percent": s}} if isinstance(s, int) else s for s in stages]
    return POLICY | {"stages": named} | fields


SHADOW = {"shadow": {"percent": 100}}
HALF_FOR_LONG = {"canary": {"percent": 50, "duration": "1h"}}
HOLDBACK = {"holdback": {"percent": 20, "duration": "1h"}}


def at_half(**spec):
    sized = SizedRollout(plan(HALF_FOR_LONG), **spec)
    sized.push("v2")
    sized.until(lambda: sized.shares.get("v2") == 0.5)
    sized.settle()
    return sized


def promoted(policy=POLICY, **spec):
    sized = SizedRollout(policy, **spec)
    sized.push("v2")
    sized.until(lambda: sized.status.phase == "Promoted")
    sized.settle()
    return sized


def users_of(sized, name):
    routing, allocation = sized.routing, sized.routing.allocation
    arms = {u: allocation.arm(bucket(allocation.salt, u)) if allocation else -1 for u in range(200)}
    servers = {u: routing.run.arms[arm] if arm >= 0 else routing.stable for u, arm in arms.items()}
    return {user for user, version in servers.items() if version.name == name}


def test_stable_keeps_its_size_and_the_candidate_has_its_share():
    sized = SizedRollout(plan(SHADOW, 10, 50), replicas=10)
    assert sized.sizes == {"v1": 10}
    sized.push("v2")
    sizes = []
    while sized.tick(traffic=True).phase != "Promoted":
        sizes.append(sized.sizes["v2"])
        assert sized.sizes["v1"] == 10
    assert [a for a, b in zip(sizes, [0, *sizes], strict=False) if a != b] == [10, 1, 5, 10]
    assert sized.sizes == {"v1": 10, "v2": 10}


def test_a_rollout_first_turns_ready_at_its_full_size_and_stays_so_as_it_grows():
    sized = SizedRollout()
    sized.status, first = Status(), sized.revisions["v1"]
    first.ready, first.starting = 1, 3
    assert "Only 1 of the 4 pods" in sized.step().conditions[0].message
    assert sized.true_conditions() == {"Reconciling"}
    sized.tick()
    sized.edit(replicas=8)
    assert sized.true_conditions() == {"Ready"}


def test_without_max_surge_a_rollback_is_instant_though_stable_has_lost_a_pod():
    sized = at_half()
    sized.revisions["v1"].ready -= 1
    sized.step()
    sized.leave(rollback={})
    assert sized.shares == {"v1": 1}
    sized.step(drained=False)
    assert (sized.shares, sized.sizes) == ({"v1": 1}, {"v1": 4, "v2": 2})
    sized.step()
    assert sized.sizes == {"v1": 4}


@pytest.mark.parametrize(("spec", "kept"), [({}, False), ({"scaleDownAfter": "1h"}, True)])
def test_the_previous_revision_goes_at_the_end_of_the_bake_by_default(spec, kept):
    sized = promoted(**spec)
    sized.step(seconds=1700)
    assert "v1" in sized.sizes
    sized.step(seconds=200)
    assert ("v1" in sized.sizes) is kept
    sized.step(seconds=1800)
    assert sized.sizes == {"v2": 4}


def test_the_previous_revision_is_kept_while_the_promoted_one_has_no_pod():
    sized = promoted()
    sized.revisions["v2"].ready = 0
    sized.step(seconds=1900)
    sized.step()
    assert sized.sizes["v1"] == 4


@pytest.mark.parametrize(("spec", "stable"), [({}, 10), ({"maxSurge": 1}, 6)])
def test_an_autoscaler_scales_both_arms_during_a_run(spec, stable):
    sized = at_half(**spec)
    run = sized.status.state.run.id
    sized.edit(replicas=10)
    sized.settle()
    assert (sized.sizes, sized.shares["v2"]) == ({"v1": stable, "v2": 5}, 0.5)
    sized.edit(replicas=2)
    sized.settle()
    assert (sized.sizes, sized.status.state.run.id) == ({"v1": 2, "v2": 1}, run)


def test_an_autoscaler_sees_only_the_pods_that_answer_users():
    sized = SizedRollout(plan(SHADOW, HALF_FOR_LONG))
    sized.push("v2")
    status = sized.settle()
    model = "rampgate.dev/model=bot,rampgate.dev/revision in"
    assert (status.stage.kind, status.replicas, status.selector) == ("shadow", 4, f"{model} (v1)")
    sized.until(lambda: "v2" in sized.shares)
    status = sized.settle()
    assert (status.replicas, status.selector) == (6, f"{model} (v1,v2)")


def test_a_rollout_scaled_to_zero_waits_and_then_goes_on():
    sized = SizedRollout(replicas=0, maxSurge="25%")
    sized.push("v2")
    sized.step()
    status = sized.step(seconds=7200)
    assert (status.reason, sized.sizes) == ("AwaitingCapacity", {})
    assert "`replicas: 0`" in status.message
    sized.edit(replicas=2)
    sized.until(lambda: sized.status.phase == "Promoted")


def test_a_forced_promotion_moves_users_as_the_candidate_gets_its_pods():
    sized = at_half()
    early = users_of(sized, "v2")
    assert sized.command(promote={"run": 1, "reason": "now"}).phase == "Promoted"
    assert (sized.shares, users_of(sized, "v2")) == ({"v2": 0.5, "v1": 0.5}, early)
    assert sized.true_conditions() == {"Promoted", "Reconciling"}
    sized.settle()
    assert (sized.shares, sized.true_conditions()) == ({"v2": 1}, {"Promoted", "Ready"})


def test_a_shadow_mirrors_no_more_than_the_surge_can_take():
    sized = SizedRollout(plan(SHADOW, 50), maxSurge=1)
    sized.push("v2")
    status = sized.settle()
    assert (sized.sizes, status.stage.percent) == ({"v1": 4, "v2": 1}, 25)
    assert sized.routing.allocation.slices[0].end == 0.25
    assert "25% of users, not 100%" in status.warnings[0]
    sized.leave(rollback={})
    assert sized.routing.allocation is None


def test_a_stage_begins_its_time_once_it_has_its_whole_share():
    sized = SizedRollout(plan(HALF_FOR_LONG), maxSurge=1)
    sized.push("v2")
    assert sized.tick().stage.percent == 25
    sized.step(seconds=1000)
    sized.until(lambda: sized.shares["v2"] == 0.5)
    assert sized.status.state.run.entered_at == sized.now


def test_guardrails_act_while_the_share_ramps_above_half():
    sized = SizedRollout(plan(50), replicas=8, maxSurge=1)
    sized.push("v2")
    sized.until(lambda: sized.shares.get("v2") == 0.75)
    sized.traffic(failing=0.5)
    assert sized.step().reason == "GuardrailBreached"


def test_under_max_surge_a_rollback_moves_users_as_pods_return():
    sized = at_half(replicas=8, maxSurge=1)
    exposed = users_of(sized, "v2")
    sized.leave(rollback={})
    assert (awaiting_pods(sized.status).name, sized.shares["v2"]) == ("v1", 0.5)
    status = sized.step()
    assert (status.phase, sized.shares["v2"]) == ("RolledBack", 0.375)
    assert "37.5% of users are still on v2" in status.message
    while "v2" in sized.shares:
        assert users_of(sized, "v2") <= exposed
        exposed = users_of(sized, "v2")
        sized.tick()
    sized.settle()
    assert (sized.sizes, sized.most_pods, sized.status.warnings) == ({"v1": 8}, 9, ())


def test_nobody_stays_on_a_version_that_has_no_ready_pod():
    sized = at_half(replicas=8, maxSurge=1)
    sized.revisions["v2"].ready = 0
    sized.command(rollback={})
    assert sized.shares == {"v1": 1}


def test_a_rollback_whose_pods_do_not_return_ends_at_the_progress_deadline():
    sized = at_half(replicas=8, maxSurge=1)
    sized.revisions["v1"].trouble = "pod v1-a is Unschedulable"
    sized.command(rollback={})
    assert "Pod v1-a is Unschedulable." in sized.settle().warnings
    sized.step(seconds=1800)
    assert (sized.shares, sized.history[-1].reason) == ({"v1": 1}, "ProgressDeadlineExceeded")


def test_a_breach_in_the_bake_is_checked_on_the_pods_that_the_surge_has_kept():
    sized = promoted(maxSurge=1)
    assert sized.sizes == {"v1": 1, "v2": 4}
    sized.serve_everyone(400, failing=0.5, abandoning=0)
    sized.step()
    assert sized.shares == {"v2": 0.75, "v1": 0.25}
    assert sized.step(seconds=130).phase == "RolledBack"
    sized.settle()
    assert (sized.shares, sized.sizes, sized.most_pods) == ({"v1": 1}, {"v1": 4}, 5)


@pytest.mark.parametrize("seconds", [1, 4000])
def test_a_revert_moves_users_back_as_pods_return_in_the_bake_and_after_it(seconds):
    sized = promoted(maxSurge=1)
    sized.step(seconds)
    sized.settle()
    sized.push("v1")
    seen = set()
    for _ in range(20):
        seen.add(sized.shares.get("v2"))
        sized.tick()
    sized.settle()
    assert seen >= {0.75, 0.5, 0.25}
    assert (sized.sizes, sized.most_pods, sized.status.run) == ({"v1": 4}, 5, 1)


@pytest.mark.parametrize("replicas", [2, 3, 6, 7, 13])
def test_one_pod_of_surge_leads_all_the_way_there_and_back(replicas):
    sized = promoted(replicas=replicas, maxSurge=1)
    sized.command(rollback={})
    sized.settle(ticks=60)
    assert (sized.sizes, sized.most_pods) == ({"v1": replicas}, replicas + 1)


def test_one_replica_with_one_of_surge_still_rolls_back_with_no_controller():
    sized = promoted(replicas=1, maxSurge=1)
    sized.leave(rollback={})
    assert (sized.shares, sized.most_pods) == ({"v1": 1}, 2)


def test_no_pod_starts_while_those_that_exist_cannot_be_counted():
    sized = SizedRollout(maxSurge=1)
    sized.revisions["v1"].stopping = None
    sized.revisions["v2"], sized.template = ReplicaSet(), "v2"
    sized.look()
    assert sized.orders() == {}


def test_a_surge_of_no_pods_is_refused():
    with pytest.raises(UserError, match="at least 1 pod"):
        SizedRollout(maxSurge=0)


PLANS = [
    plan(10, 50),
    plan(SHADOW, 50, {"approval": {}}),
    plan(5, 25, 80, 100),
    plan(33, HOLDBACK),
    plan(50, bake="0s"),
]


def disturb(sized, chance):
    """What people do in the middle of things."""
    status, state = sized.status, sized.status.state
    earlier = [version.name for version in state.earlier]
    forced = {"run": status.run, "reason": "now"}
    match chance.choice(["push", "push", "revert", "rollback", "back", "promote", "retry", "wait"]):
        case "push":
            sized.push(f"v{len(sized.revisions) + 1}")
        case "revert":
            sized.push(chance.choice([state.serving.name, *earlier]))
        case "rollback":
            sized.leave(rollback={})
        case "back" if earlier:
            sized.leave(rollback={"to": chance.choice(earlier)})
        case "promote" | "retry" as name:
            sized.leave(**{name: forced})
        case "wait" if not (state.leaving or (state.run and state.run.capacity_wait)):
            sized.step(seconds=4000)


@pytest.mark.parametrize("seed", [*range(8), 11, 40])
def test_pods_stay_within_the_surge_and_every_user_has_one(seed):
    chance = random.Random(seed)
    replicas, surge = chance.choice([1, 2, 3, 4, 6, 7, 11]), chance.choice([1, 1, 2, 3])
    sized = SizedRollout(chance.choice(PLANS), replicas=replicas, maxSurge=surge)

    def check():
        assert sized.count <= replicas + surge
        for name, share in sized.shares.items():
            assert sized.revisions[name].ready >= math.ceil(share * replicas - 1e-4), name

    sized.push("v2")
    for _ in range(100):
        if chance.random() < 0.08:
            disturb(sized, chance)
            check()
        elif sized.status.reason == "AwaitingApproval":
            sized.leave(approve={"run": sized.status.run})
        for revision in sized.revisions.values():
            revision.start(chance.randint(0, 2))
            revision.stop(chance.randint(0, 2))
        if sized.status.state.run and sized.routing.run == sized.status.state.run:
            sized.traffic(units=150, failing=0.6 if chance.random() < 0.02 else 0)
        sized.step(drained=chance.random() < 0.7)
        check()

    for _ in range(2):  # A push that waited for the first rollback has its run afterwards.
        sized.leave(rollback={})
        sized.settle(ticks=80)
    sized.step(seconds=4000)
    sized.settle()
    assert sized.sizes == {sized.status.serving: replicas}
    assert "ProgressDeadlineExceeded" not in [entry.reason for entry in sized.history]
