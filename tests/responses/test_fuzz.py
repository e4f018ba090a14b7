"""Whatever a backend sends, the scorer gives a value or says that it could not."""

import json
import os
import random

import pytest
from msgspec import msgpack

from rampgate.evidence.batch import RawResponse
from rampgate.metrics.exchange import Scores
from rampgate.responses.rewrite import UsageFilter
from rampgate.scoring.cases import attempt_exchange, check_attempt
from rampgate.scoring.scorer import Scorer
from rampgate.spec.stages import PreflightStage
from tests.responses.test_parse_response import ANTHROPIC_EVENTS
from tests.support.exchanges import QUESTION, completion, delta, plan_of, scene_of, sse

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1000))
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "input_tokens": 1, "output_tokens": 2}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"secret": "abcdef"}'}}
RESPONSE = {
    "output": [
        {"type": "message", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "function_call", "name": "f", "arguments": "{}"},
    ],
    "usage": USAGE,
}
BLOCKS = [{"type": "text", "text": "Hi"}, {"type": "tool_use", "name": "f", "input": {"p": 1}}]
SEEDS = {
    "openai": [
        [delta(content='{"p": 1}'), delta(tool_calls=[CALL]), delta("stop"), {"usage": USAGE}],
        [{"type": "response.completed", "response": RESPONSE}],
        completion('{"p": 1}', usage=USAGE, tools={"f": {"secret": "abcdef"}}),
        RESPONSE,
        {"data": [{"index": 0, "embedding": "AAAAAA=="}], "usage": USAGE},
    ],
    "anthropic": [list(ANTHROPIC_EVENTS), {"content": BLOCKS, "usage": USAGE}],
    "kserve": [{"p": 1, "outputs": [{"name": "a", "data": [[1]]}]}, [{"p": [0.5]}]],
    "json": [{"p": 1, "secret": {"a": ["abcdef"]}}, [{"p": 1}, {"p": 2}]],
}
ODD = [
    None, True, -1, 0.5, 10**400, 2**70, float("nan"), float("inf"), "", "\ud800", "\0", "error",
    [], {}, [None], {"type": 1}, [[1], 2], json.loads("[" * 600 + "]" * 600), '{"p": "\ud83d"}',
]  # fmt: skip


def mutated(value, chance):
    if chance.random() < 0.05:
        return chance.choice(ODD)
    if isinstance(value, dict):
        return {k: mutated(v, chance) for k, v in value.items() if chance.random() > 0.02}
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def mangled(body, chance):
    for _ in range(chance.choice([0, 0, 0, 1, 3])):
        at = chance.randrange(len(body) + 1)
        noise = chance.choice([b"", b"\n", b"\r", b"\n\n", b"data:", b"\xff", b"event: error\n"])
        body = body[:at] + noise + body[at + chance.choice([0, 1, 20, 10_000]) :]
    return body


def exchange_from(seed, chance):
    if isinstance(seed, list):
        body = sse(*(json.dumps(mutated(event, chance)) for event in seed))
    else:
        body = json.dumps(mutated(seed, chance)).encode()
    body = mangled(body, chance)
    return RawResponse(200, "", "", body, 5.0, [(len(body) // 2, 1.0), (len(body), 5.0)])


@pytest.mark.parametrize("protocol", SEEDS)
def test_no_answer_crashes_the_scorer_or_passes_unseen(protocol):
    checks = [
        {"refusal": {}},
        {"violatesSchema": {"schema": {"type": "object"}}},
        {"badCitation": {}},
    ]
    tool = [{"check": {"callsTool": {}}}, {"tokens": {}}] * (protocol in ("openai", "anthropic"))
    plan = plan_of(
        {"response": {"jsonPath": "$..p"}, "better": "higher"},
        {"disagreement": {"tolerance": 0.1, "ignore": ["$..id"]}},
        {"latency": {"of": "firstToken"}},
        {"label": {"jsonPath": "$.p"}},
        {"drift": {}},
        {"drift": {"of": "numbers"}},
        {"judge": {"question": "Good?", "sample": 100}},
        *({"check": check} for check in checks),
        *tool,
        protocol=protocol,
        capture={"redact": ["$..secret"]},
    )
    stage = PreflightStage(
        cases=[{"name": "c", "request": {"a": 1}, "checks": checks, "rubric": ["?"]}]
    )
    scorer, chance, read_well = Scorer(plan), random.Random(protocol), 0
    for round in range(ROUNDS):
        pair = [exchange_from(chance.choice(SEEDS[protocol]), chance) for _ in range(2)]
        body = mangled(json.dumps(mutated(QUESTION, chance)).encode(), chance)
        scores = scorer.score(scene_of(*pair, body=body, time=round))
        scores = msgpack.decode(msgpack.encode(scores), type=Scores)
        msgpack.encode(check_attempt(plan, stage.cases[0], attempt_exchange("/", body, pair[0])))
        for arm, values in scores.values.items():
            assert values[0] is not None or values[-1] == 1 or (0, arm) in scores.unreadable
            read_well += values[-1] == 0
    assert read_well > ROUNDS / 4


def test_the_usage_filter_changes_no_other_stream():
    chance = random.Random(2)
    for _ in range(ROUNDS):
        body = mangled(sse(delta(content="a"), {"choices": []}, delta("stop"), "[DONE]"), chance)
        size, hider = chance.randint(1, 40), UsageFilter()
        pieces = [hider.feed(body[at : at + size]) for at in range(0, len(body), size)]
        assert b"".join(pieces) + hider.flush() == body
