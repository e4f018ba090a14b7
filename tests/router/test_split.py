"""Who serves whom in a split, and the evidence that it gives."""

import hashlib
import threading
import time
from itertools import islice

import pytest

from rampgate.evidence.batch import bin_value
from rampgate.routing import routing_of
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Preview, Slice
from rampgate.spec.status import Commands, Rollback
from tests.support.processes import eventually
from tests.support.router import ERRORS, canary, key_of, status_of, units_in, version
from tests.support.sockets import post, response

SLOW = 1
"""The latency metric's index."""


def served_by(client, unit, **options):
    return client.ask(post(unit, **options)).headers["x-rampgate-backend"]


def test_a_ramp_step_enrols_more_users_and_nobody_swaps_arms(router):
    client, exposed = router.connect(), []
    for stage in (0, 1):
        router.route(canary(10, 40), run={"stage": stage})
        exposed.append({n for n in range(500) if served_by(client, n) == "v2"})
    assert exposed[0] < exposed[1]
    assert [len(units) for units in exposed] == [pytest.approx(n, rel=0.3) for n in (50, 200)]
    enrolled = router.evidence().enrolled("canary")
    assert {unit for unit, arm in enrolled if arm == CANDIDATE} == set(map(key_of, exposed[1]))
    assert len(dict(enrolled)) == len(enrolled) == pytest.approx(400, rel=0.1)


def test_each_arms_counts_equal_what_its_backend_received(router):
    router.route(canary(20))
    client = router.connect()
    for n in range(300):
        client.ask(post(n % 100 if n % 10 else None))
    evidence, counts = router.evidence(), router.controller.requests_by_arm()
    assert counts[CANDIDATE] == evidence.values(CANDIDATE)[0] == len(router.candidate.requests)
    assert counts[CONTROL] + counts[UNENROLLED] + 30 == len(router.stable.requests)
    assert evidence.values(UNENROLLED) == (counts[UNENROLLED], 0)
    assert (evidence.total("matched"), evidence.total("anonymous")) == (300, 30)
    assert {request.headers["x-rampgate-arm"] for request in router.candidate.requests} == {
        "candidate"
    }


@pytest.mark.parametrize(
    ("unit", "request_", "text"),
    [
        ({"header": "X-Account"}, {"extra": "x-ACCOUNT:  Zoë \r\n"}, "Zoë"),
        ({"cookie": "id"}, {"extra": 'Cookie: uid=1\r\nCookie: a=2; id="x%40y"\r\n'}, "x@y"),
        ({"query": "user"}, {"path": "/p?xuser=1&user=a%2Fb+c&user=2"}, "a/b c"),
        ({"jsonPath": "$.who.id"}, {"body": b'{"who": {"id": 42.0}}'}, "42"),
        ({"jsonPath": "$.id"}, {"body": b'{"x": "%b", "id": "z"}' % (b"x" * 900_000)}, "z"),
        ({"jsonPath": "$.id"}, {"body": b"[" * 100_000}, None),
        ({"jsonPath": "$.id"}, {"body": b'{"id": null}'}, None),
        ({"header": "x-account"}, {"extra": "x-account:\r\n"}, None),
    ],
    ids=range(8),
)
def test_a_unit_is_found_where_the_policy_says(router, unit, request_, text):
    router.route(unit=unit)
    assert router.post(None, **request_).status == 200
    evidence = router.evidence()
    assert [key for key, _ in evidence.enrolled()] == ([key_of(text)] if text else [])
    assert evidence.total("anonymous") == (text is None)


def test_where_each_request_is_a_unit_its_id_names_it(router):
    router.route(unit={"request": {}})
    ids = {router.post(None).headers["x-rampgate-request-id"] for _ in range(20)}
    assert {key for key, _ in router.evidence().enrolled()} == set(map(key_of, ids))
    assert len(ids) == 20


def test_errors_are_bad_events_in_every_arm_and_are_never_fast(router):
    router.route(canary(10))
    router.stable.always(response(status=500))
    router.candidate.always(response(status=429))
    arms = (CANDIDATE, CONTROL, UNENROLLED)
    for arm in arms:
        router.post(router.unit(arm))
    evidence = router.evidence()
    assert [(s.metric, s.unit, s.arm, s.share) for s in evidence.bad_events()] == [
        (0, key_of(router.unit(arm)), arm, 0.1) for arm in arms
    ]
    assert [evidence.values(arm) for arm in arms] == [(1, 1)] * 3
    assert [evidence.values(arm, SLOW) for arm in arms] == [(0, 0)] * 3
    assert not any(batch.histograms for batch in evidence.cohorts())


def test_only_the_policys_statuses_are_errors(router):
    router.route(guardrails=[ERRORS | {"errors": {"statuses": ["5xx", 202]}}])
    for status in (200, 202, 404, 503):
        router.candidate.always(response({"score": 1}, status))
        router.post(router.unit(CANDIDATE))
    assert router.evidence().values(CANDIDATE) == (4, 2)


def test_a_hung_request_is_enrolled_and_counted_slow_while_it_hangs_and_only_once(router):
    go = threading.Event()
    router.route(threshold=100)
    router.candidate.respond = lambda peer, request: go.wait(30) and response({"score": 1})
    client = router.connect()
    client.send(post(router.unit(CANDIDATE)))
    eventually(lambda: router.controller.values(CANDIDATE, SLOW) == (1, 1))
    assert [(s.metric, s.arm) for s in router.controller.bad_events()] == [(SLOW, CANDIDATE)]
    go.set()
    client.read()
    evidence = router.evidence()
    assert (evidence.values(CANDIDATE), evidence.values(CANDIDATE, SLOW)) == ((1, 0), (1, 1))


def test_a_client_that_hangs_up_early_enrols_its_unit_and_gives_no_value(router):
    gone, client = router.candidate.hang(), router.connect()
    client.send(post(router.unit(CANDIDATE)))
    assert eventually(router.controller.enrolled) == {(key_of(router.unit(CANDIDATE)), CANDIDATE)}
    client.close()
    eventually(lambda: gone)
    evidence = router.evidence()
    assert evidence.values(CANDIDATE) == evidence.values(CANDIDATE, SLOW) == (0, 0)


def test_stable_is_measured_until_the_limits_are_frozen(router):
    router.stable.respond = lambda peer, request: time.sleep(0.03) or response()
    router.route(run={"limits": {}, "entered_at": None})
    for unit in range(5):
        assert router.post(unit).headers["x-rampgate-backend"] == "v1"
    router.route()
    router.post(router.unit(CONTROL))
    evidence = router.evidence()
    assert evidence.values(CONTROL, 0, "baseline") == (5, 0)
    assert evidence.values(CONTROL, SLOW, "baseline") == (0, 0)
    batches = evidence.cohorts("baseline")
    bins = [pair for batch in batches for pair in batch.histograms.get(SLOW, {}).get(0, {}).items()]
    assert sum(count for _, count in bins) == 5
    assert min(bin_value(index) for index, _ in bins) >= 29


def test_a_rollback_cuts_nothing_in_flight_and_its_evidence_stays_with_its_run(router):
    go, unit = threading.Event(), router.unit(CANDIDATE)
    router.candidate.respond = lambda peer, request: go.wait(30) and response(["late"])
    client = router.connect()
    client.send(post(unit))
    eventually(lambda: router.candidate.requests)
    router.publish(router.status.replace(commands=Commands(rollback=Rollback())))
    assert router.post(unit).json == {"model": "stable"}

    def latest():
        batch = router.controller.batches[-1]
        return batch.revision, batch.draining

    revision = routing_of(router.status).revision
    eventually(lambda: latest() == (revision, 1))
    router.route(run={"id": "run-2"})
    go.set()
    assert client.read().json == ["late"]
    eventually(lambda: latest()[1] == 0)
    evidence = router.evidence()
    assert evidence.values(CANDIDATE) == (1, 0)
    assert {batch.run for batch in evidence.batches if batch.cohorts} == {"run-1"}


def test_a_testers_token_reaches_the_candidate_until_it_expires_and_is_no_evidence(router):
    previews = tuple(
        Preview(digest=hashlib.sha256(token).hexdigest(), expires=time.time() + left)
        for token, left in ((b"good", 600), (b"old", -1))
    )
    router.route(canary(1), state={"previews": previews})
    client, unit = router.connect(), router.unit(UNENROLLED)
    tries = [f"x-rampgate-preview: {token}\r\n" for token in ("good", "old", "wrong")]
    assert [served_by(client, unit, extra=extra) for extra in tries] == ["v2", "v1", "v1"]
    assert "x-rampgate-preview" not in router.candidate.requests[0].headers
    assert router.evidence().requests_by_arm() == {UNENROLLED: 2}


def test_in_a_bandit_stage_each_arm_has_its_own_backend(router):
    third = version("v3", router.server().url)
    slices = (Slice(end=0.1, arm=2), Slice(end=0.2, arm=CANDIDATE), Slice(end=0.3, arm=CONTROL))
    router.route(
        [{"bandit": {"percent": 20, "duration": "1h"}}, *canary(50)],
        primary={"name": "won", "outcome": {"event": "won"}, "better": "higher", "effect": "3pp"},
        run={"challengers": (third,), "slices": slices},
    )
    client = router.connect()
    assert [served_by(client, router.unit(arm)) for arm in (-1, 0, 1, 2)] == [
        "v1",
        "v1",
        "v2",
        "v3",
    ]
    assert {arm for _, arm in router.evidence().enrolled("stage-0")} == {0, 1, 2}


def test_in_a_holdback_the_old_version_serves_the_control_arm(router):
    old, new = version("v1", router.stable.url), version("v2", router.candidate.url)
    stages = [*canary(50), {"holdback": {"percent": 10, "duration": "1d"}}]
    router.publish(status_of(old, new, stages, state={"serving": new}, run={"stage": 1}))
    client = router.connect()
    assert {served_by(client, u) for u in islice(units_in(router.status, CONTROL), 5)} == {"v1"}
    assert {served_by(client, router.unit(CANDIDATE)), served_by(client, None)} == {"v2"}
