"""More exchanges than the scorer can take."""

import json
import random
import time
from collections import Counter
from itertools import islice

import pytest

from rampgate.router.trip import BUDGET
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually
from tests.support.router import ERRORS, units_in
from tests.support.sockets import post, response

REQUESTS = 3000
ERROR_RATE = 0.3
SCHEMA = {"items": {"allOf": [{"minimum": -bound} for bound in range(10)]}}
COSTLY = {"name": "schema", "check": {"violatesSchema": {"schema": SCHEMA}}, "margin": "1pp"}
MESSAGE = {"role": "assistant", "content": json.dumps([1] * 150)}
GOOD = response({"choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}]})
BAD = response({"error": {"message": "out of memory"}})


def test_an_overloaded_scorer_reads_a_fair_sample(router):
    chance, sent = random.Random(0), Counter()
    router.route(protocol="openai", guardrails=[ERRORS, COSTLY])
    router.stable.always(GOOD)
    router.candidate.respond = lambda peer, request: BAD if request.json["fails"] else GOOD
    units = {arm: list(islice(units_in(router.status, arm), 200)) for arm in (CONTROL, CANDIDATE)}
    client = router.connect()

    def send(arm):
        sent[arm] += 1
        body = json.dumps({"fails": chance.random() < ERROR_RATE}).encode()
        client.ask(post(chance.choice(units[arm]), body, "/v1/chat/completions"))

    send(CONTROL)
    eventually(lambda: router.controller.endings(CONTROL).succeeded)
    for _ in range(REQUESTS):
        send(chance.choice((CONTROL, CANDIDATE)))
        time.sleep(0.001)
    eventually(lambda: not router.worker.stats().scoring_delay)
    evidence = router.evidence()

    endings = {arm: evidence.endings(arm) for arm in sent}
    read = {arm: 1 - endings[arm].unread / sent[arm] for arm in sent}
    count, failures = evidence.values(CANDIDATE)
    assert {arm: endings[arm].total for arm in sent} == sent
    assert not evidence.total("lost")
    assert not router.worker.stats().counters.trips
    assert 0 < read[CONTROL] < 0.7
    assert read[CANDIDATE] == pytest.approx(read[CONTROL], abs=0.05)
    assert evidence.values(CONTROL)[1] == 0
    assert failures / count == pytest.approx(ERROR_RATE, abs=0.2)


def test_a_candidate_that_dies_inside_a_200_trips_while_the_scorer_is_overloaded(router):
    router.route(protocol="openai", guardrails=[ERRORS, COSTLY])
    router.stable.always(GOOD)
    router.candidate.always(GOOD)
    units, client = units_in(router.status, CANDIDATE), router.connect()

    def send(count):
        for unit in islice(units, count):
            client.ask(post(unit, path="/v1/chat/completions"))
            time.sleep(0.005)

    send(1)
    eventually(lambda: router.controller.endings(CANDIDATE).succeeded)
    send(300)
    router.candidate.always(BAD)
    while not router.controller.endings(CANDIDATE).failed:
        send(1)
    before = len(router.candidate.requests)
    eventually(lambda: send(50) or router.worker.stats().tripped)
    assert router.worker.stats().counters.trips == 1
    assert len(router.candidate.requests) - before <= BUDGET
