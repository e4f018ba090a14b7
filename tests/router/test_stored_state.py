"""A request that names stored state reaches its holder, and is fair to both arms."""

import gzip
import json
from collections import Counter
from hashlib import sha256

import pytest

from rampgate.evidence.batch import ACTS, NAMES_STATE, Endings
from rampgate.spec.state import CANDIDATE, CONTROL, Preview
from rampgate.spec.status import Commands, Rollback, Status
from tests.support.processes import eventually
from tests.support.responses_api import ResponsesApi, not_found
from tests.support.router import SHADOW, canary, units_in, version
from tests.support.sockets import STREAM, chunk, response


@pytest.fixture
def router(unrouted):
    """A 50% canary between two servers that have separate stores."""
    unrouted.stable.respond = ResponsesApi("v1")
    unrouted.candidate.respond = ResponsesApi("v2")
    unrouted.route(protocol="openai")
    return unrouted


def turn(router, unit, extra="", **fields):
    body = json.dumps({"input": "Hi"} | fields).encode()
    return router.post(unit, body, "/v1/responses", extra)


def begin(router, arm):
    return turn(router, router.unit(arm)).json["id"]


def ask(router, method, path):
    return router.connect().ask(f"{method} {path} HTTP/1.1\r\nHost: r\r\n\r\n".encode(), method)


def left_out(router):
    return sum((Counter(each.left_out) for each in router.evidence().cohorts()), Counter())


def with_no_run(router, **state):
    router.publish(Status(phase="Promoted", state=router.status.state.replace(run=None, **state)))


@pytest.mark.parametrize("size", [2, 600_000])
def test_a_conversation_from_before_a_ramp_step_stays_and_is_not_held_against_anyone(router, size):
    old = begin(router, CONTROL)
    answer = turn(router, router.unit(CANDIDATE), previous_response_id=old, input="x" * size)
    assert (answer.json["turns"], answer.headers["x-rampgate-backend"]) == (2, "v1")
    assert left_out(router) == {NAMES_STATE: 1}
    assert router.evidence().endings(CANDIDATE) == Endings(unread=1)
    assert router.evidence().values(CANDIDATE) == (0, 0)
    assert len(router.evidence().enrolled()) == 2


@pytest.mark.parametrize(
    "refusal",
    [
        response({"detail": "Not Found"}, 404),
        not_found(400, "Invalid 'previous_response_id': expected an ID that begins with 'resp'."),
        response(gzip.compress(b"previous_response_not_found"), 400, "Content-Encoding: gzip\r\n"),
        STREAM
        + chunk(b'data: {"error": {"code": "previous_response_not_found"}}\n\n')
        + chunk(b""),
    ],
)
def test_other_servers_ways_to_refuse_are_understood(router, refusal):
    old = begin(router, CONTROL)
    router.candidate.always(refusal)
    assert turn(router, router.unit(CANDIDATE), previous_response_id=old).json["turns"] == 2


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (404, "The model `small` does not exist."),
        (400, "The context is too long."),
        (400, "previous_response_id is not supported."),
        (500, "Previous response not found."),
    ],
)
def test_any_other_refusal_is_the_candidates_failure_and_is_not_sent_again(router, status, message):
    old = begin(router, CONTROL)
    router.candidate.always(not_found(status, message))
    answer = turn(router, router.unit(CANDIDATE), previous_response_id=old)
    assert (answer.status, answer.json["error"]["message"]) == (status, message)
    assert len(router.stable.requests) == 1
    assert router.evidence().values(CANDIDATE) == (1, 1)


@pytest.mark.parametrize("earlier_answers", [None, 500])
def test_a_candidate_that_loses_its_own_state_fails(router, earlier_answers):
    earlier = router.server(lambda peer, request: response(b"Down", earlier_answers))
    if not earlier_answers:
        earlier.close()
    router.route(protocol="openai", state={"earlier": (version("v0", earlier.url),)})
    router.candidate.respond.forgets = True
    answer = turn(router, router.unit(CANDIDATE), previous_response_id=begin(router, CANDIDATE))
    assert answer.status == (earlier_answers or 400)
    assert router.evidence().values(CANDIDATE) == (2, 1)


def test_once_stores_are_seen_apart_only_turns_that_began_in_their_arm_count_in_full(router):
    control, candidate = router.unit(CONTROL), router.unit(CANDIDATE)
    router.stable.respond.keep({"id": "resp_old", "turns": 40})
    for unit in (candidate, control):
        assert turn(router, unit, previous_response_id="resp_old").json["turns"] == 41
    for unit in (candidate, control):
        turn(router, unit, previous_response_id=turn(router, unit).json["id"])
    evidence = router.evidence()
    assert [evidence.values(arm)[0] for arm in (CONTROL, CANDIDATE)] == [3, 2]
    assert [evidence.values(arm, 1)[0] for arm in (CONTROL, CANDIDATE)] == [2, 2]


def test_with_a_shared_store_every_turn_is_its_arms_and_counts(router):
    router.candidate.respond.store = router.stable.respond.store
    answer = turn(router, router.unit(CANDIDATE), previous_response_id=begin(router, CONTROL))
    assert answer.json["model"] == "v2"
    assert router.evidence().values(CANDIDATE, 1) == (1, 0)


def test_a_stored_answer_is_found_by_its_path_with_no_unit(router):
    path = f"/v1/responses/{begin(router, CANDIDATE)}"
    calls = [("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", ""), ("GET", "")]
    statuses = [ask(router, method, path + rest).status for method, rest in calls]
    assert statuses == [200, 200, 200, 404]


def test_a_tester_reaches_what_either_version_stored_during_a_shadow(router):
    preview = Preview(digest=sha256(b"pass").hexdigest(), expires=2**40)
    router.route(SHADOW, protocol="openai", state={"previews": (preview,)})
    token = "x-rampgate-preview: pass\r\n"
    for extra in ("", token):
        key = turn(router, None, extra).json["id"]
        assert router.post(None, path=f"/v1/responses/{key}/cancel", extra=token).status == 200
    assert ask(router, "GET", f"/v1/responses/{key}").status == 404


def test_a_404_that_is_about_nothing_stored_is_asked_of_nobody_else(router):
    router.stable.always(response(b"No", 404))
    assert ask(router, "GET", "/v1/models/gpt-9").status == 404
    assert not router.candidate.requests


def test_the_passthrough_is_asked_first_and_then_the_versions(router):
    other = router.server(ResponsesApi("other"))
    router.route(protocol="openai", state={"passthrough": version("other", other.url)})
    for arm in (CONTROL, CANDIDATE):
        assert ask(router, "GET", f"/v1/responses/{begin(router, arm)}").status == 200
    assert len(other.requests) == 2


@pytest.mark.parametrize("remembered_as", ["earlier", "withdrawn"])
def test_conversations_outlast_two_promotions_or_a_null_result(router, remembered_as):
    router.route(protocol="openai", stable={"body": {"seed": 1}})
    first, second = begin(router, CONTROL), begin(router, CANDIDATE)
    v1, v2 = router.status.state.run.arms
    v3 = version("v3", router.server(ResponsesApi("v3")).url)
    with_no_run(router, serving=v3, **{remembered_as: (v2, v1)})
    assert turn(router, None, previous_response_id=second).json["model"] == "v2"
    assert turn(router, None, previous_response_id=first).json["model"] == "v1"
    assert router.stable.requests[-1].json["seed"] == 1
    assert "seed" not in router.candidate.requests[-1].json
    assert turn(router, None).json["model"] == "v3"


def test_a_version_that_was_rolled_back_or_scaled_down_is_not_asked(router):
    lost, v2 = begin(router, CANDIDATE), router.status.state.run.candidate
    router.publish(router.status.replace(commands=Commands(rollback=Rollback())))
    assert turn(router, None, previous_response_id=lost).status == 400
    for state in (
        {"withdrawn": (v2,), "rejected": (v2.identity,)},
        {"withdrawn": None, "rejected": (), "earlier": (v2.replace(parked_replicas=2),)},
    ):
        with_no_run(router, **state)
        assert turn(router, None, previous_response_id=lost).status == 400
    assert len(router.candidate.requests) == 1


def test_a_holder_that_is_down_gives_an_error_that_clients_retry(router):
    held = begin(router, CANDIDATE)
    router.candidate.close()
    assert turn(router, router.unit(CANDIDATE), previous_response_id=held).status == 502


def test_a_new_conversation_begins_in_its_arms_store_or_else_in_stables(router):
    unit = router.unit(CANDIDATE)

    def model_of_a_new_conversation():
        created = router.post(unit, path="/v1/conversations").json["id"]
        return turn(router, unit, conversation=created).json["model"]

    assert [model_of_a_new_conversation() for _ in range(2)] == ["v1", "v2"]
    router.candidate.always(response(b"Down", 500))
    assert router.post(unit, path="/v1/conversations").headers["x-rampgate-backend"] == "v1"


def test_old_conversations_neither_trip_a_candidate_nor_stall_its_trip(router):
    old, units = begin(router, CONTROL), units_in(router.status, CANDIDATE)
    for _ in range(40):
        assert turn(router, next(units), previous_response_id=old).status == 200
    assert turn(router, next(units)).json["model"] == "v2"
    trip = router.worker._dispatcher.recorder.diversion.trips[CANDIDATE]
    eventually(lambda: not trip._in_flight)


def test_a_shadow_stores_nothing_and_is_not_blamed_for_stables_ids(router):
    router.route(SHADOW, protocol="openai", candidate={"body": {"store": True}})
    first = turn(router, "u", "Idempotency-Key: 1\r\n").json["id"]
    assert turn(router, "u", previous_response_id=first).json["turns"] == 2
    assert turn(router, "u", previous_response_id="resp_of_nobody").status == 400
    assert left_out(router) == {NAMES_STATE: 2}
    assert router.evidence().values(CANDIDATE) == router.evidence().values(CONTROL) == (1, 0)
    assert not router.candidate.respond.store
    assert all("x-rampgate-shadow" in each.headers for each in router.candidate.requests)
    assert not any("idempotency-key" in each.headers for each in router.candidate.requests)


def test_a_shadow_on_a_shared_store_compares_later_turns(router):
    router.candidate.respond.store = store = router.stable.respond.store
    noise = {"name": "differs", "disagreement": {"noiseFloor": True}, "margin": "5pp"}
    router.route(SHADOW, protocol="openai", guardrails=[noise])
    turn(router, "u", previous_response_id=turn(router, "u").json["id"])
    assert router.evidence().endings(CANDIDATE).total == 2
    assert (len(router.stable.requests), len(store)) == (4, 2)


@pytest.mark.parametrize(
    "stage", [SHADOW[0], {"interleave": {"percent": 100, "jsonPath": "$.hits", "item": "$"}}]
)
def test_a_request_that_acts_gets_no_second_call(router, stage):
    router.route([stage, *canary(50)], protocol="openai")
    router.stable.respond.keep({"id": "conv_1"})
    assert turn(router, "u", conversation="conv_1").status == 200
    assert turn(router, "u", tools=[{"type": "mcp"}], input="x" * 600_000).status == 200
    eventually(lambda: sum(each.left_out.get(ACTS, 0) for each in router.controller.cohorts()) == 2)
    assert not router.candidate.requests


def test_nothing_is_mirrored_to_a_candidate_whose_own_patch_acts(router):
    router.route(SHADOW, protocol="openai", candidate={"body": {"tools": [{"type": "mcp"}]}})
    turn(router, "u")
    assert left_out(router) == {ACTS: 1}
    assert not router.candidate.requests


@pytest.mark.parametrize("run", [{"paused": True}, {"veto": ""}, {"shadow_passed": True}])
def test_mirroring_stops_while_a_run_has_no_use_for_it(router, run):
    router.route(SHADOW, protocol="openai", run=run)
    turn(router, "u")
    router.route(SHADOW, protocol="openai")
    turn(router, "u", input="Again")
    router.evidence()
    assert [each.json["input"] for each in router.candidate.requests] == ["Again"]


@pytest.mark.parametrize("path", ["/tasks/summarize", "/responses/v1", "/jobs/text-to-speech"])
def test_a_route_that_the_candidate_lacks_is_its_failure(unrouted, path):
    unrouted.route()
    unrouted.candidate.always(response({"detail": "Not Found"}, 404))
    assert unrouted.post(unrouted.unit(CANDIDATE), path=path).status == 404
    assert unrouted.evidence().endings(CANDIDATE) == Endings(failed=1)


def test_a_candidate_is_not_excused_for_what_it_has_shown_that_it_holds(unrouted):
    unrouted.route()
    refusal, statuses = response({"detail": "Not Found"}, 404), []
    for answer in (refusal, response({"model": "candidate"}), refusal, refusal):
        unrouted.candidate.always(answer)
        statuses.append(unrouted.post(unrouted.unit(CANDIDATE), path="/tasks/llama3").status)
    assert statuses == [200, 200, 404, 404]
    assert unrouted.evidence().endings(CANDIDATE).failed == 2
