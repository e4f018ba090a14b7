"""Evidence reaches the controller once, or is reported lost."""

import time

import pytest

from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.sockets import post, response


def recorded(evidence):
    return evidence.values(CONTROL)[0] + evidence.values(CANDIDATE)[0]


def test_a_router_with_no_routing_answers_503_and_still_ships_batches(unrouted):
    assert unrouted.post().status == 503
    assert eventually(lambda: unrouted.controller.batches)[0].run == ""


@pytest.mark.parametrize("failure", ["lost reply", 401, 503, "not a receipt"])
def test_a_batch_is_sent_again_unchanged_until_it_is_acknowledged(router, failure):
    controller, tries = router.controller, []

    def flaky(peer, request):
        tries.append(request.body)
        if tries.count(request.body) > 1:
            return controller.store(peer, request)
        if failure == "lost reply":
            controller.store(peer, request)
            return peer.close()
        return response(b"<html>", status=failure if isinstance(failure, int) else 200)

    controller.respond = flaky
    for unit in range(10):
        router.post(unit)
    evidence = router.evidence()
    assert (recorded(evidence), evidence.total("lost")) == (10, 0)
    assert [b.sequence for b in evidence.batches] == list(range(1, len(evidence.batches) + 1))


@pytest.mark.parametrize("status", [400, 413])
def test_a_batch_that_is_refused_counts_as_lost(router, status):
    controller = router.controller
    controller.always(response(status=status))
    for backend in (router.stable, router.candidate):
        backend.always(response(status=404))  # It counts at once, with no wait for the scorer.
    for unit in range(10):
        router.post(unit)
    eventually(lambda: router.call(router.worker.stats).counters.lost >= 10)
    controller.respond = controller.store
    router.post()
    evidence = router.evidence()
    assert (evidence.total("lost"), evidence.total("matched")) == (10, 11)
    assert recorded(evidence) in (1, 2)  # The tenth may have been in flight as its batch closed.


def test_what_overflows_while_the_controller_is_down_is_counted(router, limit):
    limit(SEALED_BYTES=3000, BATCH_ROWS=20)
    controller, client = router.controller, router.connect()
    controller.always(response(status=503))
    for backend in (router.stable, router.candidate):
        backend.always(response(status=404))  # It counts at once, with no wait for the scorer.
    sent = 0
    while not router.call(router.worker.stats).counters.lost or sent < 500:
        sent += 1
        assert client.ask(post(sent)).status == 404
    assert router.call(router.worker.stats).backlog < 30_000
    controller.respond = controller.store
    evidence = router.evidence()
    assert evidence.total("lost") > 0
    assert evidence.total("matched") == sent
    # A request that is in flight as a batch is dropped has only part of its evidence in it.
    assert recorded(evidence) + evidence.total("lost") == pytest.approx(sent, abs=5)


def test_a_busy_controller_gets_fewer_batches_but_a_bad_event_at_once(router):
    controller = router.controller
    controller.pause = 6
    router.route(run={"id": "run-2"})
    eventually(lambda: controller.batches[-1].run == "run-2")
    time.sleep(0.5)
    router.post(router.unit(CONTROL))
    time.sleep(1)
    assert recorded(controller) == 0
    router.candidate.always(response(status=500))
    router.post(router.unit(CANDIDATE))
    eventually(controller.bad_events, timeout=4)
