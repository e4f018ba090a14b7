"""Status fits etcd, however long the prompts and however many the versions."""

import json
import random
import string

from rampgate.lifecycle.status_size import ETCD_BYTES
from rampgate.routing import routing_of
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status
from tests.released.release import assert_released_router_accepts
from tests.support.commands import send
from tests.support.lifecycle import ManagedRollout, backend

LENGTH = 120_000


def noise(seed):
    return "".join(random.Random(seed).choices(string.ascii_letters + " <>", k=LENGTH))


def revised(number):
    return f"Revision {number}. {noise(0)}"[:LENGTH]


def stored_size(managed):
    """With kubectl's copy of the spec, and the API server's escapes."""
    text = json.dumps([managed.rollout, managed.rollout, managed.status.dump()])
    return len(text.replace("<", "\\u003c").replace(">", "\\u003e"))


def after_promotions(prompt, count=11):
    managed = ManagedRollout(stable=backend("v0", systemPrompt=prompt(0)))
    for number in range(1, count):
        managed.edit(candidate=backend(f"v{number}", systemPrompt=prompt(number)))
        assert stored_size(managed) < ETCD_BYTES
        managed.command(promote={"run": number, "reason": "for the test"})
        assert stored_size(managed) < ETCD_BYTES
    return managed


def test_ten_revisions_of_a_long_prompt_all_stay_servable_from_status_alone():
    managed = after_promotions(revised)
    assert len(managed.status.state.earlier) == 10
    promoted = managed.status
    for to, number in [(None, 9), ("v0", 0)]:
        send(managed, "rollback", to=to)
        routing = routing_of(read_router_status(managed.status.dump()))
        assert routing.stable.backend.system_prompt == revised(number)
        if to is None:
            assert assert_released_router_accepts(managed.status) == [routing.revision]
    assert assert_released_router_accepts(managed.look()) == [routing.revision]

    damaged = promoted.dump() | {"commands": {"rollback": {}}}
    damaged["state"]["packed"] = "damaged"
    assert routing_of(read_router_status(damaged)).stable.name == "v9"


def test_where_prompts_have_nothing_in_common_the_oldest_go_and_the_history_says_so():
    managed = after_promotions(noise)
    kept = [version.name for version in managed.status.state.earlier]
    assert kept[:2] == ["v9", "v8"]
    gone = [entry.message for entry in managed.history if entry.reason == "VersionForgotten"]
    assert len(kept) + len(gone) == 10
    assert "v0" in gone[0]


def test_an_upgrade_alone_takes_no_version_away():
    managed = ManagedRollout()
    stored = managed.promote(backend("v2")).dump()
    stored["state"]["earlier"] += [
        {"backend": backend(f"old{n}", systemPrompt=noise(n)), "identity": str(n)} for n in range(9)
    ]
    managed.status = Status.model_validate(stored)
    before = managed.status.state.earlier
    assert managed.look().state.earlier == before
