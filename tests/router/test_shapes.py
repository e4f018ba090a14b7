"""The router has an answer read unless it is plainly of stable's shape."""

import json
import random

import pytest

from rampgate.evidence.batch import Endings
from rampgate.router.body_tests import field_test, is_plain_json, is_plain_prediction
from rampgate.router.scoring_process import ScoringProcess
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.scoring.test_recognition import Canary
from tests.support.exchanges import completion, scene_of, whole
from tests.support.processes import eventually
from tests.support.router import ERRORS
from tests.support.shapes import DEAD, RARE, SOUND
from tests.support.sockets import post, response

NEVER_TRIPS = [ERRORS | {"action": "warn"}]


def ask(router, arm, answers, path="/invocations"):
    """Each backend answers with the request's body."""
    router.stable.respond = router.candidate.respond = lambda peer, asked: response(asked.body)
    client, unit = router.connect(), router.unit(arm)
    for answer in answers:
        client.ask(post(unit, json.dumps(answer).encode(), path))
    eventually(lambda: not router.worker.stats().scoring_delay and not router.worker.stats().calls)


@pytest.mark.parametrize(("protocol", "usual", "dead"), DEAD)
def test_stables_own_answer_is_plain_and_no_dead_one_is(protocol, usual, dead):
    scorer = Canary(protocol).after(whole(usual)).scorer
    holds_field = field_test(scorer.score(scene_of(whole(usual))).usual_field)
    no_failure = is_plain_prediction if protocol == "kserve" else is_plain_json
    for indent in (None, 1):
        bodies = [json.dumps(answer, indent=indent).encode() for answer in (usual, dead)]
        assert [holds_field(body) and no_failure(body) for body in bodies] == [True, False]


@pytest.mark.parametrize("protocol", ["json", "kserve"])
def test_dead_answers_fail_and_their_sound_twins_succeed(router, protocol):
    router.route(guardrails=NEVER_TRIPS, protocol=protocol)
    dead = [(usual, answer) for of, usual, answer in DEAD if of == protocol]
    sound = SOUND if protocol == "json" else [({"predictions": [1]}, {"predictions": [0], "n": 1})]
    for n, (usual, answer) in enumerate(dead + sound):
        ask(router, CONTROL, [usual] * 22, f"/m{n}/invocations")
        ask(router, CANDIDATE, [answer], f"/m{n}/invocations")
    assert router.evidence().endings(CANDIDATE) == Endings(succeeded=len(sound), failed=len(dead))


def test_a_language_models_blank_answer_fails(router):
    router.route(guardrails=NEVER_TRIPS, protocol="openai")
    ask(router, CONTROL, [completion("Hi")] * 22, "/v1/chat/completions")
    ask(router, CANDIDATE, [completion(""), completion("Hello")], "/v1/chat/completions")
    assert router.evidence().endings(CANDIDATE) == Endings(succeeded=1, failed=1)


@pytest.mark.parametrize(("rate", "fails"), [(0.08, False), (0.9, True)])
def test_stables_rare_answers_excuse_only_a_candidate_that_is_as_it_is(router, rate, fails):
    router.route(guardrails=NEVER_TRIPS, capture={"samples": 0})
    chance = random.Random(1)

    def mix(rate):
        return [chance.choice(RARE) if chance.random() < rate else {"score": 1} for _ in range(60)]

    ask(router, CONTROL, RARE + [{"score": 1}] * 40)
    for _ in range(8):
        ask(router, CONTROL, mix(0.08))
        ask(router, CANDIDATE, mix(rate))
    evidence = router.evidence()
    failed = evidence.endings(CANDIDATE).failed
    assert evidence.endings(CONTROL).failed == 0
    assert failed > 300 if fails else failed == 0


def test_ordinary_answers_are_not_scored(router, monkeypatch):
    router.route(guardrails=NEVER_TRIPS, capture={"samples": 0})
    ask(router, CONTROL, [{"score": 1}] * 22, "/users/1/score")
    scored = []
    monkeypatch.setattr(ScoringProcess, "_feed", lambda self: scored.append(self.jobs))
    ask(router, CANDIDATE, [{"new": None, "score": 0}] * 50, "/users/2/score?fast")
    assert (scored, router.evidence().endings(CANDIDATE)) == ([], Endings(succeeded=50))
