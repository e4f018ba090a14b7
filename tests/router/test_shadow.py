"""A shadow is invisible, bounded, and counted in pairs."""

import threading
import time

import pytest

from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.router import ERRORS, SHADOW, canary, key_of
from tests.support.sockets import STREAM, answer, chunk, post

SLOW = 1


def both(evidence, metric=0):
    return evidence.values(CONTROL, metric), evidence.values(CANDIDATE, metric)


def test_sampled_units_are_mirrored_with_the_shadows_own_host_and_a_mark(rig):
    rig.route([{"shadow": {"percent": 30}}])
    client = rig.connect()
    assert {client.ask(post(n % 100)).json["model"] for n in range(200)} == {"stable"}
    evidence, mirrored = rig.evidence(), rig.candidate.requests
    units = {request.headers["x-user-id"] for request in mirrored}
    assert len(mirrored) == 2 * len(units) == pytest.approx(60, rel=0.4)
    assert evidence.enrolled("stage-0") == {(key_of(u), arm) for u in units for arm in (0, 1)}
    assert both(evidence) == ((len(mirrored), 0),) * 2
    assert evidence.requests_by_arm()[CANDIDATE] == len(mirrored)
    assert mirrored[0].headers["host"] == f"127.0.0.1:{rig.candidate.port}"
    assert {request.headers["x-rampgate-shadow"] for request in mirrored} == {"1"}
    assert not any("x-rampgate-shadow" in request.headers for request in rig.stable.requests)


def test_a_hung_shadow_holds_up_nobody_and_the_excess_is_shed(rig, limit):
    limit(MIRRORS=5)
    rig.route(SHADOW)
    rig.candidate.hang()
    client = rig.connect()
    assert [client.ask(post(n)).status for n in range(200)] == [200] * 200
    eventually(lambda: rig.controller.total("shed") == 195)
    assert len(rig.candidate.requests) == 5


def test_shadow_work_is_bounded_in_bytes_and_resumes(rig, limit):
    limit(MIRROR_BYTES=2500)
    go = threading.Event()
    rig.route(SHADOW)
    rig.candidate.respond = lambda peer, request: go.wait(30) and answer()
    for _ in range(5):
        rig.post(body=b"x" * 1000)
    go.set()
    eventually(lambda: rig.controller.values(CANDIDATE) == (2, 0))
    rig.post(body=b"x" * 2500)
    assert (rig.evidence().total("shed"), len(rig.candidate.requests)) == (3, 3)


def test_a_hung_shadow_is_slow_at_once_and_an_error_long_before_its_timeout(rig, limit):
    rig.route(SHADOW, threshold=1000)
    gone = rig.candidate.hang()
    rig.post()
    eventually(lambda: both(rig.controller, SLOW) == ((1, 0), (1, 1)))
    assert both(rig.controller) == ((0, 0), (0, 0))
    limit(MIRROR_PATIENCE=0.1, MIRROR_PATIENCE_FACTOR=1)
    eventually(lambda: gone)
    evidence = rig.evidence()
    assert both(evidence) == both(evidence, SLOW) == ((1, 0), (1, 1))


def test_a_shadow_that_is_still_talking_is_not_called_broken(rig, limit):
    def trickle(peer, request):
        peer.send(STREAM)
        for _ in range(30):
            peer.send(chunk(b"x"))
            time.sleep(0.05)
        return chunk(b"")

    limit(MIRROR_PATIENCE=0.8)
    rig.route(SHADOW)
    rig.candidate.respond = trickle
    rig.post()
    eventually(lambda: both(rig.controller, SLOW) == ((1, 0), (1, 0)))
    assert both(rig.controller) == ((1, 0), (1, 0))


@pytest.mark.parametrize(
    ("stable", "candidate", "struck"),
    [(200, 500, [CANDIDATE]), (500, 200, [CONTROL]), (500, 500, [])],
)
def test_only_discordant_pairs_strike_and_a_metric_counts_in_both_arms_or_neither(
    rig, stable, candidate, struck
):
    rig.route(SHADOW)
    rig.stable.always(answer(status=stable))
    rig.candidate.always(answer(status=candidate))
    assert rig.post().status == stable
    evidence = rig.evidence()
    assert [(s.arm, s.share) for s in evidence.bad_events()] == [(arm, 0.5) for arm in struck]
    assert both(evidence) == ((1, stable == 500), (1, candidate == 500))
    assert both(evidence, SLOW) == ((0, 0), (0, 0))


def test_a_client_that_leaves_unanswered_ends_the_mirrored_call_too(rig):
    rig.route(SHADOW)
    live, mirrored, client = rig.stable.hang(), rig.candidate.hang(), rig.connect()
    client.send(post())
    eventually(lambda: rig.candidate.requests and rig.stable.requests)
    client.close()
    eventually(lambda: live and mirrored)
    assert both(rig.evidence()) == ((0, 0), (0, 0))


def test_a_warm_up_is_mirrored_and_not_counted(rig):
    rig.route([{"shadow": {"percent": 100, "warmup": "1h"}}], run={"entered_at": time.time()})
    rig.post()
    assert not rig.evidence().enrolled()
    assert len(rig.candidate.requests) == 1


def test_a_noise_floor_asks_stable_twice(rig):
    source = {"jsonPath": "$.model", "noiseFloor": True}
    rig.route(SHADOW, guardrails=[{"name": "differs", "disagreement": source, "margin": "5pp"}])
    rig.post()
    eventually(lambda: both(rig.controller) == ((1, 0), (1, 1)))
    rig.stable.respond = lambda peer, request: answer({"model": str(request.headers)})
    rig.post()
    eventually(lambda: both(rig.controller) == ((2, 1), (2, 2)))
    marks = [request.headers.get("x-rampgate-shadow", "") for request in rig.stable.requests]
    assert sorted(marks) == ["", "", "1", "1"]


def interleave(rig, wait):
    stage = {"interleave": {"percent": 100, "jsonPath": "$.items", "wait": wait}}
    rig.route([stage, *canary(50)], guardrails=[ERRORS])
    listed = b'{"items": ["a", "b", "c", "d"], "took": 3}'
    rig.stable.always(STREAM + chunk(listed[:9]) + chunk(listed[9:]) + chunk(b""))


@pytest.mark.parametrize("delay", [0, 0.2])
def test_two_rankers_lists_are_merged_and_remembered(rig, delay):
    interleave(rig, "30s")
    rig.candidate.respond = lambda *_: time.sleep(delay) or answer({"items": ["w", "x", "y", "z"]})
    client = rig.connect()
    client.send(post() * 2)
    answers = [client.read(), client.read()]
    impressions = rig.evidence().all("impressions")
    for got, impression in zip(answers, impressions, strict=True):
        assert (sorted(got.json["items"]), got.json["took"]) == (["a", "b", "w", "x"], 3)
        assert impression.request == got.headers["x-rampgate-request-id"]
        assert impression.teams == {"a": CONTROL, "b": CONTROL, "w": CANDIDATE, "x": CANDIDATE}


@pytest.mark.parametrize("reply", [None, answer(status=500), answer({"no": "list"})])
def test_a_ranker_that_is_late_or_fails_leaves_stables_list(rig, reply):
    interleave(rig, "50ms")
    rig.candidate.always(reply)
    assert rig.post().json["items"] == ["a", "b", "c", "d"]
    rig.candidate.close()
    assert not rig.evidence().all("impressions")
