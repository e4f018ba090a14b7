"""Each request ends as exactly one of four things, in its arm."""

import random
import time
from collections import Counter

import pytest

from rampgate.evidence.batch import Endings
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from tests.support.processes import eventually
from tests.support.router import ERRORS, SHADOW, canary
from tests.support.sockets import STREAM, chunk, post, response

EVENT = chunk(b'data: {"text": "a"}\n\n')
ANSWERS = {
    "whole": ("succeeded", response({"score": 1})),
    "stream": ("succeeded", STREAM + EVENT + chunk(b"data: [DONE]\n\n") + chunk(b"")),
    "status": ("failed", response(status=500)),
    "error": ("failed", response({"error": "out of memory"})),
    "event": ("failed", STREAM + EVENT + chunk(b'data: {"error": "lost"}\n\n') + chunk(b"")),
    "cut": ("failed", STREAM + EVENT),
    "hang": ("abandoned", STREAM),
    "queued": ("unread", response({"object": "response", "status": "queued"})),
}
NEVER_TRIPS = [ERRORS | {"action": "warn"}]


def as_asked(peer, request):
    name = request.json[request.headers["x-rampgate-arm"]]
    peer.send(ANSWERS[name][1])
    if name == "cut":
        peer.close()


@pytest.mark.parametrize("stages", [canary(30), SHADOW], ids=["split", "shadow"])
@pytest.mark.parametrize("seed", range(2))
def test_the_four_counts_add_up_under_any_mix_of_faults(router, stages, seed):
    chance, expected = random.Random(seed), Counter()
    router.route(stages, guardrails=NEVER_TRIPS)
    router.stable.respond = router.candidate.respond = as_asked
    paired = stages is SHADOW
    arms = [CONTROL] if paired else [CONTROL, CANDIDATE, UNENROLLED]
    names = [name for name in ANSWERS if not (paired and name == "hang")]
    weights = [chance.random() for _ in names]
    lessons = [(CONTROL, [name, name]) for name in ("whole", "stream")]  # Stable's two shapes.
    mix = [(chance.choice(arms), chance.choices(names, weights, k=2)) for _ in range(78)]
    for arm, (stable, candidate) in lessons + mix:
        served = candidate if arm == CANDIDATE else stable
        expected[arm, ANSWERS[served][0]] += 1
        expected[CANDIDATE, ANSWERS[candidate][0]] += paired
        client = router.connect()
        body = f'{{"stable": "{stable}", "candidate": "{candidate}"}}'.encode()
        client.send(post("u" if paired else router.unit(arm), body))
        head = client.begin()
        if served == "cut":
            while client.socket.recv(1024):
                pass
        elif served != "hang":
            client.finish(head)
        client.close()
    wanted = {
        arm: Endings(**{name: expected[arm, name] for name in Endings.__struct_fields__})
        for arm in (CONTROL, CANDIDATE, UNENROLLED)
    }
    eventually(lambda: not router.worker.stats().scoring_delay and not router.worker.stats().calls)
    evidence = router.evidence()
    assert {arm: evidence.endings(arm) for arm in wanted} == wanted
    assert evidence.total("matched") == 80
    assert all(batch.counts_endings for batch in evidence.batches)


@pytest.mark.parametrize(
    "odd",
    [response(b"", 302), response(b"<html>", kind="text/html"), response(b"", 204)],
    ids=["redirect", "page", "empty"],
)
@pytest.mark.parametrize("stable_too", [False, True])
def test_an_answer_of_another_kind_than_stables_is_a_failure(router, odd, stable_too):
    router.candidate.always(odd)
    if stable_too:
        router.stable.always(odd)
    for arm in (CANDIDATE, *[CONTROL] * 20, CANDIDATE):
        router.post(router.unit(arm))
    eventually(lambda: router.controller.endings(CANDIDATE).unread == 1)
    after = Endings(succeeded=stable_too, failed=not stable_too, unread=1)
    eventually(lambda: router.controller.endings(CANDIDATE) == after)


def test_a_form_that_cannot_be_patched_is_no_evidence_for_either_arm(router):
    router.route(candidate={"body": {"model": "small"}})
    for arm in (CONTROL, CANDIDATE):
        router.post(router.unit(arm), b"--boundary\r\n")
    evidence = router.evidence()
    assert evidence.endings(CONTROL) == evidence.endings(CANDIDATE) == Endings(unread=1)
    assert not evidence.enrolled()
    assert "multipart" in evidence.batches[-1].problems[0]


def test_a_request_that_only_the_candidates_rewrite_refuses_is_its_failure(router, limit):
    limit(BODY=300_000)
    router.route(candidate={"body": {"model": "small"}})
    assert router.post(router.unit(CANDIDATE), b"{}".ljust(400_000)).status == 413
    assert router.evidence().endings(CANDIDATE) == Endings(failed=1)


def test_a_blocked_event_loop_is_no_timeout_and_no_slowness(router):
    router.route(candidate={"timeout": "1s"}, threshold=1500)
    router.candidate.respond = lambda peer, request: time.sleep(2.2) or response()
    client = router.connect()
    client.send(post(router.unit(CANDIDATE)))
    eventually(lambda: router.candidate.requests, interval=0.005)
    router.call(time.sleep, 2)
    assert client.read().status == 200
    assert router.evidence().values(CANDIDATE, 1) == (1, 0)


def test_a_sample_leaves_the_error_rate_as_it_is(router, monkeypatch):
    def one_in_four(self, request_id):
        return 0 if hash(request_id) % 4 else 4

    monkeypatch.setattr("rampgate.router.scoring_process.ScoringProcess.weight_of", one_in_four)
    router.route(guardrails=NEVER_TRIPS)
    router.candidate.respond = as_asked
    client, unit = router.connect(), router.unit(CANDIDATE)
    for name in [b"whole", b"stream", b"status", b"error"] * 150:
        client.ask(post(unit, b'{"candidate": "%b"}' % name))
    eventually(lambda: not router.worker.stats().scoring_delay)
    count, failures = router.evidence().values(CANDIDATE)
    assert failures / count == pytest.approx(0.5, abs=0.13)
    assert router.controller.endings(CANDIDATE).total == 600
