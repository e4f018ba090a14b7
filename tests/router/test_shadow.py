"""A shadow is invisible, bounded, and counted in pairs."""

import threading
import time

import pytest

from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.router import ERRORS, SHADOW, canary, key_of
from tests.support.sockets import STREAM, chunk, post, response

SLOW = 1


def both(evidence, metric=0):
    return evidence.values(CONTROL, metric), evidence.values(CANDIDATE, metric)


def test_sampled_units_are_mirrored_with_the_shadows_own_host_and_a_mark(router):
    router.route([{"shadow": {"percent": 30}}])
    client = router.connect()
    assert {client.ask(post(n % 100)).json["model"] for n in range(200)} == {"stable"}
    evidence, mirrored = router.evidence(), router.candidate.requests
    units = {request.headers["x-user-id"] for request in mirrored}
    assert len(mirrored) == 2 * len(units) == pytest.approx(60, rel=0.4)
    assert evidence.enrolled("stage-0") == {(key_of(u), arm) for u in units for arm in (0, 1)}
    assert both(evidence) == ((len(mirrored), 0),) * 2
    assert evidence.requests_by_arm()[CANDIDATE] == len(mirrored)
    assert mirrored[0].headers["host"] == f"127.0.0.1:{router.candidate.port}"
    assert {request.headers["x-rampgate-shadow"] for request in mirrored} == {"1"}
    assert not any("x-rampgate-shadow" in request.headers for request in router.stable.requests)


def test_a_hung_shadow_holds_up_nobody_and_the_excess_is_shed(router, limit):
    limit(MIRRORS=5)
    router.route(SHADOW)
    router.candidate.hang()
    client = router.connect()
    assert [client.ask(post(n)).status for n in range(200)] == [200] * 200
    eventually(lambda: router.controller.total("shed") == 195)
    assert len(router.candidate.requests) == 5


def test_shadow_work_is_bounded_in_bytes_and_resumes(router, limit):
    limit(MIRROR_BYTES=2500)
    go = threading.Event()
    router.route(SHADOW)
    router.candidate.respond = lambda peer, request: go.wait(30) and response({"model": "any"})
    for _ in range(5):
        router.post(body=b"x" * 1000)
    go.set()
    eventually(lambda: router.controller.values(CANDIDATE) == (2, 0))
    router.post(body=b"x" * 2500)
    assert (router.evidence().total("shed"), len(router.candidate.requests)) == (3, 3)


def test_a_hung_shadow_is_slow_at_once_and_an_error_long_before_its_timeout(router, limit):
    router.route(SHADOW, threshold=1000)
    gone = router.candidate.hang()
    router.post()
    eventually(lambda: both(router.controller, SLOW) == ((1, 0), (1, 1)))
    assert both(router.controller) == ((0, 0), (0, 0))
    limit(MIRROR_PATIENCE=0.1, MIRROR_PATIENCE_FACTOR=1)
    eventually(lambda: gone)
    evidence = router.evidence()
    assert both(evidence) == both(evidence, SLOW) == ((1, 0), (1, 1))


def test_a_shadow_that_is_still_talking_is_not_called_broken(router, limit):
    def trickle(peer, request):
        peer.send(STREAM)
        for _ in range(30):
            peer.send(chunk(b"data: 1\n\n"))
            time.sleep(0.05)
        return chunk(b"")

    limit(MIRROR_PATIENCE=0.8)
    router.route(SHADOW)
    router.stable.always(STREAM + chunk(b"data: 1\n\n") + chunk(b""))
    router.candidate.respond = trickle
    router.post()
    eventually(lambda: both(router.controller, SLOW) == ((1, 0), (1, 0)))
    eventually(lambda: both(router.controller) == ((1, 0), (1, 0)))


@pytest.mark.parametrize(
    ("stable", "candidate", "struck"),
    [(200, 500, [CANDIDATE]), (500, 200, [CONTROL]), (500, 500, [])],
)
def test_only_discordant_pairs_are_bad_events_and_a_metric_counts_in_both_arms_or_neither(
    router, stable, candidate, struck
):
    router.route(SHADOW)
    router.stable.always(response({"model": "any"}, status=stable))
    router.candidate.always(response({"model": "any"}, status=candidate))
    assert router.post().status == stable
    evidence = router.evidence()
    assert [(s.arm, s.share) for s in evidence.bad_events()] == [(arm, 0.5) for arm in struck]
    assert both(evidence) == ((1, stable == 500), (1, candidate == 500))
    assert both(evidence, SLOW) == ((0, 0), (0, 0))


def test_a_client_that_leaves_unanswered_ends_the_mirrored_call_too(router):
    router.route(SHADOW)
    live, mirrored, client = router.stable.hang(), router.candidate.hang(), router.connect()
    client.send(post())
    eventually(lambda: router.candidate.requests and router.stable.requests)
    client.close()
    eventually(lambda: live and mirrored)
    assert both(router.evidence()) == ((0, 0), (0, 0))


def test_a_warm_up_is_mirrored_and_not_counted(router):
    router.route([{"shadow": {"percent": 100, "warmup": "1h"}}], run={"entered_at": time.time()})
    router.post()
    assert not router.evidence().enrolled()
    assert len(router.candidate.requests) == 1


def test_a_noise_floor_asks_stable_twice(router):
    source = {"jsonPath": "$.model", "noiseFloor": True}
    router.route(SHADOW, guardrails=[{"name": "differs", "disagreement": source, "margin": "5pp"}])
    router.post()
    eventually(lambda: both(router.controller) == ((1, 0), (1, 1)))
    router.stable.respond = lambda peer, request: response({"model": str(request.headers)})
    router.post()
    eventually(lambda: both(router.controller) == ((2, 1), (2, 2)))
    marks = [request.headers.get("x-rampgate-shadow", "") for request in router.stable.requests]
    assert sorted(marks) == ["", "", "1", "1"]


def interleave(router, wait):
    stage = {"interleave": {"percent": 100, "jsonPath": "$.items", "wait": wait}}
    router.route([stage, *canary(50)], guardrails=[ERRORS])
    listed = b'{"items": ["a", "b", "c", "d"], "took": 3}'
    router.stable.always(STREAM + chunk(listed[:9]) + chunk(listed[9:]) + chunk(b""))


@pytest.mark.parametrize("delay", [0, 0.2])
def test_two_rankers_lists_are_merged_and_remembered(router, delay):
    interleave(router, "30s")
    router.candidate.respond = lambda *_: (
        time.sleep(delay) or response({"items": ["w", "x", "y", "z"]})
    )
    client = router.connect()
    client.send(post() * 2)
    answers = [client.read(), client.read()]
    impressions = router.evidence().all("impressions")
    for got, impression in zip(answers, impressions, strict=True):
        assert (sorted(got.json["items"]), got.json["took"]) == (["a", "b", "w", "x"], 3)
        assert impression.request == got.headers["x-rampgate-request-id"]
        assert impression.teams == {"a": CONTROL, "b": CONTROL, "w": CANDIDATE, "x": CANDIDATE}


@pytest.mark.parametrize(
    "reply", [None, response({"model": "any"}, status=500), response({"no": "list"})]
)
def test_a_ranker_that_is_late_or_fails_leaves_stables_list(router, reply):
    interleave(router, "50ms")
    router.candidate.always(reply)
    assert router.post().json["items"] == ["a", "b", "c", "d"]
    router.candidate.close()
    assert not router.evidence().all("impressions")
