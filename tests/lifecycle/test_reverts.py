"""With `stable` and `candidate`: an old spec is applied again, or an old workload is deleted."""

import pytest

from rampgate.lifecycle.checkpoints import UNDO_SECONDS
from tests.support.commands import outcome
from tests.support.lifecycle import ManagedRollout, backend, deployed

V1, V2, V3, V4 = (backend(f"v{number}") for number in range(1, 5))


def released_twice(tidies=True):
    managed = ManagedRollout()
    managed.promote(V2)
    managed.edit(stable=V2 if tidies else V1, candidate=V3)
    managed.run_until(phase="Promoted", serving="v3")
    return managed


@pytest.mark.parametrize("tidies", [True, False])
def test_the_previous_spec_brings_back_what_served_under_it(tidies):
    managed = released_twice(tidies)
    status = managed.edit(stable=V1, candidate=V2)
    assert (status.reason, status.run, managed.servers) == ("Reverted", 2, {"v2"})
    status = managed.look(UNDO_SECONDS + 1)
    assert (status.warnings, managed.true_conditions()) == ((), {"Ready"})

    managed.edit(stable=V2, candidate=V3)
    assert (managed.servers, managed.true_conditions()) == ({"v2"}, {"Stalled"})
    assert outcome(managed, "retry") == "applied"
    managed.run_until(phase="Promoted", serving="v3")


def test_a_spec_whose_stable_was_never_tidied_is_known_too():
    managed = released_twice(tidies=False)
    managed.edit(stable=V3, candidate=V4)
    managed.run_until(phase="Promoted", serving="v4")
    assert managed.edit(stable=V1, candidate=V3).serving == "v3"


def test_a_promotion_by_the_first_release_is_known_too():
    managed = released_twice()
    state = managed.status.state
    earlier = tuple(version.replace(promoted_over=None) for version in state.earlier)
    managed.status = managed.status.replace(state=state.replace(earlier=earlier))
    assert managed.edit(stable=V1, candidate=V2).serving == "v2"


def test_in_mid_run_the_previous_spec_only_ends_the_run():
    managed = ManagedRollout()
    managed.promote(V2)
    managed.edit(stable=V2, candidate=V3)
    managed.look(UNDO_SECONDS + 1)
    assert managed.servers == {"v2", "v3"}
    managed.edit(stable=V1, candidate=V2)
    managed.look(UNDO_SECONDS + 1)
    assert (managed.servers, managed.true_conditions()) == ({"v2"}, {"Ready"})
    assert managed.edit(stable=V2, candidate=V3).run == 3


def test_a_spec_that_was_never_current_means_what_it_says():
    assert released_twice().edit(stable=V1).serving == "v1"
    status = released_twice().edit(stable=V3, candidate=V2)
    assert (status.serving, status.run, status.candidate) == ("v3", 3, "v2")


def test_users_return_only_as_the_earlier_version_has_pods():
    second = deployed("v2")
    managed = ManagedRollout()
    managed.set_pods("v2", desired=2, ready=2)
    managed.promote(second)
    managed.edit(stable=second, candidate=V3)
    managed.run_until(phase="Promoted", serving="v3")
    del managed.pods["v2"]
    assert (managed.edit(stable=V1, candidate=second).phase, managed.servers) == ("Holding", {"v3"})
    managed.set_pods("v2", desired=2, ready=2)
    assert (managed.look().phase, managed.servers) == ("RolledBack", {"v2"})
    assert managed.look().run == 2


@pytest.mark.parametrize("phase", ["RolledBack", "Stopped"])
def test_deleting_the_workload_of_a_candidate_that_lost_starts_nothing(phase):
    managed = ManagedRollout(candidate=deployed("v2"))
    managed.set_pods("v2", desired=1, ready=1)
    managed.look()
    ended = managed.command(rollback={}) if phase == "RolledBack" else managed.look(15 * 86_400)
    pods = managed.pods.pop("v2")
    for _ in range(2):
        status = managed.look(UNDO_SECONDS + 1)
        assert (status.phase, status.run, status.message) == (phase, 1, ended.message)
        managed.pods["v2"] = pods
    managed.set_pods("v2", template="mended")
    assert managed.look().run == 2
