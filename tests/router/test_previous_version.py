"""What a router does by itself when stable is gone, and what it says of its clients."""

import pytest

from rampgate.evidence.client_counts import ClientCounts, unmatched_key
from rampgate.spec.state import CANDIDATE, State
from rampgate.spec.status import Status
from tests.support.processes import eventually
from tests.support.router import version
from tests.support.sockets import response


@pytest.fixture
def promoted(unrouted):
    """v2 serves, and v1 did before it."""
    unrouted.v1 = version("v1", unrouted.stable.url)
    unrouted.v2 = version("v2", unrouted.candidate.url)
    serve(unrouted, unrouted.v1)
    return unrouted


def serve(router, previous, **fields):
    state = State(key="key", declared="", serving=router.v2, earlier=(previous,), **fields)
    router.publish(Status(phase="Promoted", state=state))


def counts(router, key):
    total = ClientCounts()
    for batch in router.evidence().batches:
        total = total.plus(batch.clients.get(key, ClientCounts()))
    return total


def answer(router, **options):
    reply = router.post("u", **options)
    return reply.status, reply.headers["x-rampgate-backend"]


def test_each_ending_is_counted_outside_a_run(promoted):
    for status in (200, 200, 302, 404, 500, 503):
        promoted.candidate.always(response({}, status))
        assert answer(promoted) == (status, "v2")
    promoted.connect().ask(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
    v2 = promoted.v2.identity
    assert counts(promoted, v2) == ClientCounts(answered=3, turned_away=1, failed=2)
    assert counts(promoted, unmatched_key(v2)) == ClientCounts(failed=1)
    assert not promoted.stable.requests


def test_the_previous_version_answers_when_stable_cannot_be_connected_to(promoted):
    promoted.candidate.close()
    assert answer(promoted) == (200, "v1")
    assert counts(promoted, promoted.v2.identity) == ClientCounts(diverted=1)


def test_a_request_that_stable_may_have_received_is_not_sent_again(promoted):
    promoted.candidate.respond = lambda peer, request: peer.close()
    assert (answer(promoted), promoted.stable.requests) == ((502, "v2"), [])


@pytest.mark.parametrize("barred", ["rolled back", "scaled down", "gone too"])
def test_a_previous_version_that_is_no_good_leaves_stables_own_error(promoted, barred):
    if barred == "rolled back":
        serve(promoted, promoted.v1, rejected=(promoted.v1.identity,))
    elif barred == "scaled down":
        serve(promoted, promoted.v1.replace(parked_replicas=1))
    else:
        promoted.stable.close()
    promoted.candidate.close()
    assert answer(promoted) == (502, "v2")
    assert counts(promoted, promoted.v2.identity) == ClientCounts(failed=1)


def test_in_a_run_the_failure_is_still_the_arms_own(router):
    before = router.server()
    router.route(state={"earlier": (version("v0", before.url),)})
    router.stable.close(), router.candidate.close()
    assert router.post(router.unit(CANDIDATE)).headers["x-rampgate-backend"] == "v0"
    assert router.evidence().endings(CANDIDATE).failed == 1


def test_a_previous_version_that_is_gone_is_reported(limit, promoted):
    limit(PROBE_INTERVAL=0.05)
    promoted.stable.close()
    eventually(lambda: promoted.controller.batches[-1].unreachable == [promoted.v1.identity])
