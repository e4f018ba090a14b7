"""Requests that are routed by their bodies, and bodies too large for the event loop."""

import gzip
import json
import os
import signal

import pytest

from rampgate.evidence.batch import Endings
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import Status
from tests.support.processes import eventually
from tests.support.router import SHADOW, canary, children, status_of, version
from tests.support.sockets import post, response

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
ROWS = [0.5] * 200_000


def asking(router, unit, model, path=CHAT):
    """Who answered, and the model that it was asked for."""
    body = json.dumps({"model": model}).encode()
    name = router.post(unit, body, path).headers["x-rampgate-backend"]
    return name, {"v1": router.stable, "v2": router.candidate}[name].requests[-1].json["model"]


def patched(router, stable_is_new, candidate_is_new, **policy):
    stable = version("v1", router.stable.url, body={"model": "large"})
    candidate = version("v2", router.candidate.url, body={"model": "small"})
    versions = (
        stable.replace(skips_embeddings=stable_is_new or None),
        candidate.replace(skips_embeddings=candidate_is_new or None),
    )
    router.publish(status_of(*versions, protocol="openai", **policy))


def test_only_the_matched_models_take_part_or_are_rewritten_with_a_run_or_none(router):
    patched(router, True, True, match={"models": ["gpt-*"]})
    unit = router.unit(CANDIDATE)
    assert asking(router, unit, "gpt-9") == ("v2", "small")
    assert asking(router, unit, "judge") == ("v1", "judge")
    assert asking(router, unit, None) == ("v1", None)
    router.publish(Status(phase="RolledBack", state=router.status.state.replace(run=None)))
    assert asking(router, unit, "gpt-9") == ("v1", "large")
    assert asking(router, unit, "judge") == ("v1", "judge")
    assert router.evidence().total("matched") == 2


@pytest.mark.parametrize(
    ("stable_is_new", "candidate_is_new", "match", "expected"),
    [
        (True, True, {}, ("v1", "embedder")),
        (True, True, {"paths": [EMBEDDINGS]}, ("v2", "small")),
        (False, True, {}, ("v1", "large")),
        (False, False, {}, ("v2", "small")),
    ],
)
def test_embeddings_are_left_alone_except_by_versions_from_before_the_upgrade(
    router, stable_is_new, candidate_is_new, match, expected
):
    patched(router, stable_is_new, candidate_is_new, match=match)
    assert asking(router, router.unit(CANDIDATE), "embedder", EMBEDDINGS) == expected


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_body_gives_its_unit_and_is_rewritten(router, compress):
    router.route(unit={"jsonPath": "$.user"}, candidate={"body": {"v": 2}, "remove": ["user"]})
    body = json.dumps({"rows": ROWS, "user": router.unit(CANDIDATE)}).encode()
    extra = "Content-Encoding: gzip\r\n" if compress else ""
    router.post(None, gzip.compress(body) if compress else body, extra=extra)
    assert router.candidate.requests[0].json == {"rows": ROWS, "v": 2}
    assert router.evidence().endings(CANDIDATE) == Endings(succeeded=1)


@pytest.fixture
def stopped_helpers(router):
    """Every helper has been started, and stands still until the test lets it go on."""
    router.route(SHADOW, stable={"body": {"v": 1}}, candidate={"body": {"v": 2}})
    router.post(body=json.dumps({"rows": ROWS}).encode())
    eventually(lambda: router.candidate.requests)
    router.candidate.requests.clear()
    helpers = children("rampgate.router.bodies")

    def send(number):
        for pid in helpers:
            os.kill(pid, number)

    send(signal.SIGSTOP)
    yield send
    send(signal.SIGCONT)


def test_a_large_shadow_is_paired_even_after_its_live_call_has_ended(router, stopped_helpers):
    router.route(SHADOW, candidate={"body": {"v": 2}}, run={"id": "run-2"})
    assert router.post(body=json.dumps({"rows": ROWS}).encode()).status == 200
    assert not router.candidate.requests
    stopped_helpers(signal.SIGCONT)
    eventually(lambda: router.controller.values(CANDIDATE) == (2, 0))
    assert router.evidence().values(CONTROL) == (2, 0)


def test_a_small_request_passes_a_large_one_whose_client_may_leave(router, stopped_helpers):
    router.route(candidate={"body": {"v": 2}})
    unit, stays, leaves = router.unit(CANDIDATE), router.connect(), router.connect()
    for client in (stays, leaves):
        client.send(post(unit, json.dumps({"rows": ROWS}).encode()))
    assert router.post(unit).status == 200
    leaves.reset()
    eventually(lambda: router.call(router.worker.stats).connections == 1)
    stopped_helpers(signal.SIGCONT)
    assert stays.read().status == 200
    assert router.evidence().endings(CANDIDATE).abandoned == 0
    assert len(router.candidate.requests) == 2


def test_a_helper_that_was_killed_is_replaced(router):
    router.route(candidate={"body": {"v": 2}})
    body = json.dumps({"rows": ROWS}).encode()
    router.post(router.unit(CANDIDATE), body)
    for pid in children("rampgate.router.bodies"):
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert router.post(router.unit(CANDIDATE), body).headers["x-rampgate-backend"] == "v2"


def test_a_body_of_too_many_values_is_refused_and_a_prompts_commas_are_none(router, limit):
    limit(BODY_MEMORY=128 * 2**20)
    router.route(protocol="openai", stable={"systemPrompt": "Be brief."})
    unit = router.unit(CONTROL)
    assert router.post(unit, b'{"messages": [%b0]}' % (b"0," * 4_000_000), CHAT).status == 413
    assert router.post(unit, b'{"messages": ["%b"]}' % (b"0," * 4_000_000), CHAT).status == 200


def test_large_rankings_are_interleaved(router):
    stage = {"interleave": {"percent": 100, "jsonPath": "$.hits", "item": "$", "wait": "20s"}}
    router.route([stage, *canary(50)])
    router.stable.always(response({"hits": ["a", "b"], "rows": ROWS}))
    router.candidate.always(response({"hits": ["c", "d"]}))
    assert set(router.post().json["hits"]) == {"a", "c"}
