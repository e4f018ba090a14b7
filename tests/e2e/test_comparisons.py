"""Interleaving, bandits, holdback and drift through the real router, killed in mid-stage."""

import itertools
import random
from contextlib import ExitStack

import pytest

from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually
from tests.support.standalone import Standalone

TAKEN = {
    "name": "taken",
    "outcome": {"event": "taken", "window": "1s"},
    "better": "higher",
    "baseline": 0.3,
    "effect": "20pp",
}
ERRORS = {"name": "errors", "errors": {}, "margin": "5pp"}
CANARY = {"canary": {"percent": 50}}


@pytest.fixture
def start(tmp_path):
    """From stages and the models' answers, the first being stable's, to a running rollout."""

    def start(stages, answers, **policy):
        backends = [
            {"name": name, "url": stack.enter_context(ModelServer(answer)).url}
            for name, answer in answers.items()
        ]
        rollout = {"stable": backends[0], "candidate": backends[1], "challengers": backends[2:]}
        common = {"unit": {"header": "x-user-id"}, "guardrails": [ERRORS], "interval": "200ms"}
        run = stack.enter_context(
            Standalone(tmp_path, common | policy | {"stages": stages}, rollout)
        )
        eventually(lambda: run.status()["stage"]["percent"])
        return run

    with ExitStack() as stack:
        yield start


def serve_until(run, users, react, done):
    def serve_a_few():
        run.report([r for user in itertools.islice(users, 40) for r in react(user, run.ask(user))])
        return done(status := run.status()) and status

    return eventually(serve_a_few, timeout=150, interval=0)


def restart(run):
    before = run.status()
    run.process.kill()
    run.start()
    after = run.status()
    assert (after["run"], after["stage"]["index"]) == (before["run"], before["stage"]["index"])


def take_by_appeal(user, answer):
    taken = answer.is_success and random.Random(user).random() < answer.json()["appeal"]
    return [{"unit": user, "event": "taken", "value": taken}]


def backends(run, users):
    return [run.ask(user).headers["x-rampgate-backend"] for user in users]


def test_a_ranker_that_loses_the_interleaving_is_stopped(start):
    stage = {"percent": 100, "jsonPath": "$.items", "window": "1s", "wait": "5s", "duration": "1h"}
    run = start(
        [{"interleave": stage}, CANARY],
        {"good": lambda _: {"items": list("abcd")}, "poor": lambda _: {"items": list("wxyz")}},
    )
    shown = [run.ask(f"early-{user}") for user in range(6)]
    assert all(len(set(answer.json()["items"]) & set("abcd")) == 2 for answer in shown)
    restart(run)

    def click(user, answer):
        request = answer.headers["x-rampgate-request-id"]
        return [{"request": request, "event": "click", "item": "w" if user % 5 == 0 else "a"}]

    status = serve_until(run, itertools.count(), click, lambda s: s["phase"] == "Stopped")
    assert status["reason"] == "InterleavingLost"
    assert run.ask(0).json() == {"items": list("abcd")}


@pytest.mark.slow
def test_a_bandit_drops_a_failing_arm_and_its_pick_is_confirmed_by_a_canary(start):
    run = start(
        [{"bandit": {"percent": 50, "duration": "25s"}}, CANARY],
        {
            "stable": lambda _: {"appeal": 0.3},
            "same": lambda _: {"appeal": 0.3},
            "best": lambda _: {"appeal": 0.8},
            "broken": lambda _: Reply(status=500),
        },
        primary=TAKEN,
    )
    users = itertools.count()
    serve_until(run, users, take_by_appeal, lambda s: "broken" in " ".join(s["warnings"]))
    before = backends(run, range(-400, 0))
    restart(run)
    after = backends(run, range(-400, 0))
    if run.status()["stage"]["kind"] == "bandit":
        pairs = zip(before, after, strict=True)
        assert all(old in ("stable", "broken", new) for old, new in pairs)
    assert "broken" not in after
    status = serve_until(
        run, users, take_by_appeal, lambda s: s["phase"] in ("Promoted", "Stopped")
    )
    assert (status["phase"], status["serving"]) == ("Promoted", "best")
    assert "ArmRemoved" in [e["reason"] for e in run.client.get(f"{run.api}/history").json()]


@pytest.mark.slow
def test_a_holdback_keeps_its_users_and_sees_the_gain_fade(start):
    novel = {"appeal": 0.9}
    run = start(
        [CANARY, {"holdback": {"percent": 30, "duration": "1h"}}],
        {"old": lambda _: {"appeal": 0.3}, "new": lambda _: novel},
        primary=TAKEN,
    )
    users = itertools.count()
    serve_until(run, users, take_by_appeal, lambda s: s["phase"] == "Promoted")
    novel["appeal"] = 0.3
    before = backends(run, range(-100, 0))
    assert 10 < before.count("old") < 50
    restart(run)
    assert backends(run, range(-100, 0)) == before
    serve_until(run, users, take_by_appeal, lambda s: "has faded" in " ".join(s["warnings"]))
    assert (run.status()["phase"], run.status()["serving"]) == ("Promoted", "new")


@pytest.mark.slow
def test_a_model_whose_scores_have_drifted_is_stopped_in_shadow(start):
    drift = {"name": "scores", "drift": {"jsonPath": "$.score", "of": "numbers"}, "margin": "5pp"}
    run = start(
        [{"shadow": {"percent": 100, "duration": "1h"}}],
        {
            "old": lambda _: {"score": random.gauss(10, 1)},
            "new": lambda _: {"score": random.gauss(11, 1)},
        },
        guardrails=[drift],
    )
    backends(run, range(-20, 0))
    eventually(lambda: run.metric("scores")["candidate"]["units"] >= 10)
    restart(run)
    assert run.metric("scores")["candidate"]["units"] >= 10
    status = serve_until(
        run, itertools.count(), lambda *_: [], lambda s: s["phase"] == "RolledBack"
    )
    assert "apart" in status["message"]
