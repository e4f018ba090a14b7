"""A router does not follow a status that a restore has set back to before a rollback."""

import pytest

from rampgate.cluster.routers.rollout_watch import RolloutWatch
from rampgate.routing import routing_of
from rampgate.spec.resources import Key
from rampgate.spec.status import Status
from tests.support.lifecycle import ManagedRollout, backend

KEY = Key("default", "bot")


def routing_after(cached, *statuses):
    published = []
    watch = RolloutWatch(None, KEY, published.append, cached)
    for status in statuses:
        watch._changed(KEY, None, {"metadata": {}, "status": status.dump()})
    return routing_of(published[-1])


@pytest.mark.parametrize("phase", ["Progressing", "Promoted"])
def test_a_rolled_back_version_stays_out(phase):
    rollout = ManagedRollout(candidate=backend("v2"))
    backup = rollout.run_until(phase=phase)
    assert routing_after(Status(), backup).allocation
    rolled_back = rollout.command(rollback={})
    for routing in routing_after(Status(), rolled_back, backup), routing_after(rolled_back, backup):
        assert (routing.stable.name, routing.allocation) == ("v1", None)


def test_an_older_status_that_revives_nothing_is_followed():
    rollout = ManagedRollout(candidate=backend("v2"))
    backup = rollout.look()
    promoted = rollout.run_until(phase="Promoted")
    assert routing_after(promoted, backup) == routing_of(backup)


def test_a_retry_is_followed_though_every_other_copy_has_lost_the_rollback():
    rollout = ManagedRollout(candidate=backend("v2"))
    backup = rollout.look()
    for _ in range(5):
        rollout.command(pause={}, resume={})
    rolled_back = rollout.command(rollback={})
    rollout.status = backup
    rollout.command(rollback={})
    retried = rollout.command(retry={"run": 1})
    assert rolled_back.is_later_than(retried)
    assert routing_after(rolled_back, backup, retried).run == retried.state.run is not None
