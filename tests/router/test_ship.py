"""Evidence reaches the controller once, or is reported lost."""

import time

import pytest

from rampgate.evidence.batch import PreflightCall
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.sockets import answer, post


def recorded(evidence):
    return evidence.values(CONTROL)[0] + evidence.values(CANDIDATE)[0]


def test_a_router_with_no_routing_answers_503_and_still_reports(bare):
    assert bare.post().status == 503
    assert eventually(lambda: bare.controller.batches)[0].run == ""


@pytest.mark.parametrize("failure", ["lost reply", 401, 503, "not a receipt"])
def test_a_batch_is_sent_again_unchanged_until_it_is_acknowledged(rig, failure):
    controller, tries = rig.controller, []

    def flaky(peer, request):
        tries.append(request.body)
        if tries.count(request.body) > 1:
            return controller.store(peer, request)
        if failure == "lost reply":
            controller.store(peer, request)
            return peer.close()
        return answer(b"<html>", status=failure if isinstance(failure, int) else 200)

    controller.respond = flaky
    for unit in range(10):
        rig.post(unit)
    evidence = rig.evidence()
    assert (recorded(evidence), evidence.total("lost")) == (10, 0)
    assert [b.sequence for b in evidence.batches] == list(range(1, len(evidence.batches) + 1))


@pytest.mark.parametrize("status", [400, 413])
def test_a_batch_that_is_refused_counts_as_lost(rig, status):
    controller = rig.controller
    controller.always(answer(status=status))
    for unit in range(10):
        rig.post(unit)
    eventually(lambda: rig.call(rig.worker.stats).counters.lost >= 10)
    controller.respond = controller.store
    rig.post()
    evidence = rig.evidence()
    assert (evidence.total("lost"), evidence.total("matched")) == (10, 11)
    assert recorded(evidence) in (1, 2)  # The tenth may have been in flight as its batch closed.


def test_what_overflows_while_the_controller_is_down_is_counted(rig, limit):
    limit(OUTBOX_BYTES=3000, BATCH_ROWS=20)
    controller, client = rig.controller, rig.connect()
    controller.always(answer(status=503))
    sent = 0
    while not rig.call(rig.worker.stats).counters.lost or sent < 500:
        sent += 1
        assert client.ask(post(sent)).status == 200
    assert rig.call(rig.worker.stats).backlog < 30_000
    controller.respond = controller.store
    evidence = rig.evidence()
    assert evidence.total("lost") > 0
    assert evidence.total("matched") == sent
    # A request that is in flight as a batch is dropped has only part of its evidence in it.
    assert recorded(evidence) + evidence.total("lost") == pytest.approx(sent, abs=5)


def test_a_busy_controller_gets_fewer_batches_but_a_strike_at_once(rig):
    controller = rig.controller
    controller.pause = 6
    rig.route(run={"id": "run-2"})
    eventually(lambda: controller.batches[-1].run == "run-2")
    time.sleep(0.5)
    rig.post(rig.unit(CONTROL))
    time.sleep(1)
    assert recorded(controller) == 0
    rig.candidate.always(answer(status=500))
    rig.post(rig.unit(CANDIDATE))
    eventually(controller.bad_events, timeout=4)


def test_a_preflight_call_is_made_once_to_its_arm_and_is_no_evidence(rig):
    rig.controller.calls = [
        PreflightCall("a", "run-1", CONTROL, "/ask", b'{"q": 1}'),
        PreflightCall("b", "run-1", CANDIDATE, "/ask", b'{"q": 1}'),
        PreflightCall("c", "run-0", CANDIDATE, "/ask", b"{}"),
    ]
    rig.route([{"approval": {}}, {"shadow": {}}], candidate={"body": {"model": "new"}})
    eventually(lambda: len(rig.controller.all("answers")) == 2)
    evidence = rig.evidence()
    answers = {name: x.body for batch in evidence.batches for name, x in batch.answers.items()}
    assert answers == {"a": b'{"model": "stable"}', "b": b'{"model": "candidate"}'}
    assert [request.json for request in rig.candidate.requests] == [{"q": 1, "model": "new"}]
    assert rig.stable.requests[0].headers["x-rampgate-shadow"] == "1"
    assert (evidence.total("matched"), evidence.cohorts()) == (0, [])
