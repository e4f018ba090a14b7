"""No policy promotes a broken candidate that it guards against, and each promotes a sound one.

A fault comes always, for a share of users, or late. The default policy meets all three on every
protocol, and the shipped policies take them in turn. Each fault has one cell that is not slow.
"""

import resource

import pytest
import uvloop

from tests.gallery.faults import FAULTS
from tests.gallery.policies import POLICIES, guards_of, plan_of
from tests.gallery.protocols import PROTOCOLS
from tests.gallery.runs import Gallery
from tests.support.router import RunningRouter

ONSETS = ("always", "share", "late")
QUICKEST = ("default", "small-service", "cheaper-model", "shadow-only")


def setups_of(fault):
    """The policies that guard against it, on the protocols in which it can happen."""
    return [
        (policy, protocol)
        for policy, protocols in POLICIES.items()
        for protocol in protocols
        if all(map(PROTOCOLS[protocol].has, fault.needs))
        and guards_of(plan_of(policy, protocol)) & {*fault.rolled_back_by, *fault.held_by}
    ]


def cells():
    for number, fault in enumerate(FAULTS):
        setups = setups_of(fault)
        assert setups, f"no policy guards against {fault.name}"
        quickest = next(policy for policy in QUICKEST if policy in dict(setups))
        cheapest = [setup for setup in setups if setup[0] == quickest]
        quick = cheapest[number * 5 % len(cheapest)]
        for place, (policy, protocol) in enumerate(setups):
            turn = ONSETS[(number + place) % len(ONSETS)]
            for onset in ONSETS if policy == "default" or len(setups) < len(ONSETS) else [turn]:
                name = f"{policy}-{protocol}-{fault.name.replace(' ', '_')}-{onset}"
                marks = () if ((policy, protocol), onset) == (quick, turn) else pytest.mark.slow
                yield pytest.param(policy, protocol, fault, onset, id=name, marks=marks)


@pytest.fixture(scope="module")
def loop():
    loop = uvloop.new_event_loop()
    yield loop
    loop.close()


@pytest.fixture(scope="module")
def gallery(loop, tmp_path_factory):
    # A call that hangs keeps four sockets of this process open.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files[0], min(files[1], 20_000)), files[1]))
    router = RunningRouter(tmp_path_factory.mktemp("secrets"))
    gallery = Gallery(router)
    loop.run_until_complete(gallery.service.start())
    yield gallery
    loop.run_until_complete(gallery.service.stop())
    router.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, files)


@pytest.mark.parametrize(("policy", "protocol", "fault", "onset"), list(cells()))
def test_a_broken_candidate_is_not_promoted(loop, gallery, policy, protocol, fault, onset):
    control = loop.run_until_complete(gallery.control(policy, protocol))
    assert control.passed, f"The sound candidate did not pass: {control.seen.message}"

    broken = loop.run_until_complete(gallery.broken(policy, protocol, fault, onset))

    assert gallery.service.faults_shown
    assert not broken.passed, broken.seen.message
    is_plain_harm = guards_of(plan_of(policy, protocol)).intersection(fault.rolled_back_by)
    if is_plain_harm and gallery.service.users_failed:
        assert broken.seen.decision == "rollback", broken.seen.message
