"""Whole rollouts through `rampgate run`, decided by what the models say."""

import gzip
import itertools
import json
import time
from contextlib import ExitStack

import anthropic
import openai
import pytest
import yaml

from tests.support.exchanges import completion, delta, sse
from tests.support.judge_server import judge_server
from tests.support.models import ModelServer, Reply, chat_answer
from tests.support.processes import eventually, rampgate
from tests.support.standalone import Standalone

CHAT = "/v1/chat/completions"
QUICK = {"unit": {"header": "x-user-id"}, "protocol": "openai", "interval": "200ms"}
SHADOW = [{"shadow": {"percent": 100, "duration": "1h"}}, {"canary": {"percent": 50}}]
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Is my plan any good?"}]}


@pytest.fixture
def start(tmp_path):
    """Starts two model servers, a judge, and Rampgate in front of them."""
    with ExitStack() as stack:

        def started(policy, stable, candidate, **backend):
            servers = [stack.enter_context(ModelServer(answer)) for answer in (stable, candidate)]
            judge = {"url": stack.enter_context(judge_server()).url, "model": "referee"}
            (tmp_path / "config.yaml").write_text(yaml.safe_dump({"judges": {"default": judge}}))
            rollout = {
                "stable": {"name": "v1", "url": servers[0].url} | backend,
                "candidate": {"name": "v2", "url": servers[1].url} | backend,
            }
            run = Standalone(tmp_path, QUICK | policy, rollout, "--config", "config.yaml")
            run.servers = servers
            return stack.enter_context(run)

        yield started


def values(run, name):
    metric = run.metric(name)
    return metric["control"].get("value"), metric["candidate"].get("value")


def units(run, name):
    metric = run.metric(name)
    return metric["control"]["units"] + metric["candidate"]["units"]


def mirroring(run, ask):
    """Routers learn of a stage a moment after status shows it."""
    eventually(lambda: ask() and run.servers[1].received)


FLATTERY = {
    "primary": {
        "name": "thumbs-up",
        "outcome": {"event": "thumbs-up", "window": "2s"},
        "better": "higher",
        "effect": "20pp",
    },
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "10pp"},
        {
            "name": "honest",
            "judge": {"question": "Is it free of flattery?", "sample": 100, "minLabels": 20},
            "margin": "10pp",
        },
    ],
    "stages": [{"canary": {"percent": 50}}],
}


class Crowd:
    """Users who like to be flattered."""

    def __init__(self, start):
        self.run = start(
            FLATTERY,
            lambda request: chat_answer("It has two flaws."),
            lambda request: chat_answer("What a brilliant plan!"),
        )
        self._users = itertools.count()

    def visit(self, count=20):
        for user in itertools.islice(self._users, count):
            flattered = "brilliant" in self.run.ask(user, HELLO, CHAT).text
            if user % 10 < (8 if flattered else 3):
                self.run.report({"unit": user, "event": "thumbs-up", "time": time.time()})

    def until(self, condition):
        eventually(lambda: self.visit() or condition(self.run.status()), 200, 0.2)
        return self.run.status()


def verdicts(status):
    return {metric["name"]: metric["verdict"] for metric in status.get("metrics", ())}


@pytest.mark.slow
def test_a_flatterer_is_only_warned_about_held_by_a_veto_and_stopped_by_a_calibrated_judge(start):
    crowd = Crowd(start)
    run = crowd.run
    token = run.cli("preview").stdout.strip()
    tester = {"x-rampgate-preview": token}
    eventually(
        lambda: all("brilliant" in run.ask(n, HELLO, CHAT, **tester).text for n in "abcdefgh")
    )
    assert run.cli("veto", "--reason", "It feels off").returncode == 0

    numbers = {"thumbs-up": "won", "errors": "clear", "honest": "breached"}
    status = crowd.until(lambda status: verdicts(status) == numbers)
    assert (status["phase"], "It feels off" in status["message"]) == ("Holding", True)
    assert any("only warns" in warning for warning in status["warnings"])

    # A grade that came between the two listings below would change their order.
    eventually(lambda: units(run, "honest") == units(run, "errors"))
    items = json.loads(run.cli("review", "--limit", "20", "-o", "json").stdout)
    assert not any(word in json.dumps(items) for word in ("v2", "candidate", "verdict"))
    typed = "".join("n\n" if "brilliant" in item["answer"] else "y\n" for item in items)
    done = rampgate("review", "bot", "--limit", "20", "--server", run.admin, input=typed)
    assert done.stdout.count("Labelled") == 20, done.stderr
    status = run.until(phase="RolledBack")
    judge = run.metric("honest")["judge"]
    assert (judge["labels"], judge["kappa"], judge["calibrated"]) == (20, 1, True)
    assert "honest" in status["message"]
    assert "two flaws" in eventually(lambda: run.ask("a", HELLO, CHAT, **tester).text)


@pytest.mark.slow
def test_an_uncalibrated_judge_does_not_stop_a_promotion(start):
    status = Crowd(start).until(lambda status: status["phase"] not in ("Progressing", "Holding"))
    assert (status["phase"], verdicts(status)["honest"]) == ("Promoted", "breached")


def test_late_labels_stop_a_classifier_with_lower_recall_in_shadow(start):
    recall = {"jsonPath": "$.predictions", "measure": "recall", "threshold": 0.5}
    guardrails = [{"name": "recall", "label": recall, "margin": "2pp"}]
    run = start(
        {"protocol": "kserve", "guardrails": guardrails, "stages": SHADOW},
        lambda request: {"predictions": [request.json["instances"][0] / 100]},
        lambda request: {"predictions": [request.json["instances"][0] / 100 - 0.25]},
    )

    def ask(user=0):
        return run.ask(user, {"instances": [user % 100]}, "/v1/models/fraud:predict")

    def counted(user):
        """A burst could outrun the scorer, which would then read only a sample."""
        answer = ask(user)
        if user % 20 == 0:
            eventually(lambda: run.metric("errors")["candidate"]["units"] > user)
        return answer

    mirroring(run, ask)
    answers = {user: counted(user) for user in range(200)}
    eventually(lambda: run.metric("errors")["candidate"]["units"] == 200)
    assert (run.status()["stage"]["kind"], values(run, "recall")) == ("shadow", (None, None))
    run.report(
        [
            {
                "request": answer.headers["x-rampgate-request-id"],
                "event": "label",
                "value": user % 100 >= 45,
            }
            for user, answer in answers.items()
        ]
    )
    status = run.until(phase="RolledBack")
    assert "in shadow" in status["message"]
    assert values(run, "recall") == pytest.approx((50 / 55, 25 / 55))
    assert {answer.headers["x-rampgate-backend"] for answer in answers.values()} == {"v1"}


def openai_model(request):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    if not request.json.get("stream"):
        body = gzip.compress(json.dumps(completion("Hello there", usage=usage)).encode())
        return Reply(body, headers={"content-encoding": "gzip"})
    events = [delta(role="assistant"), delta(content="Hello"), delta("stop", content=" there")]
    if request.json.get("stream_options", {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    return Reply(map(sse, [*events, "[DONE]"]), content_type="text/event-stream")


@pytest.mark.slow
def test_the_official_openai_client_works_and_never_sees_usage_that_it_did_not_ask_for(start):
    guardrails = [
        {"name": "cost", "cost": {}, "margin": 1},
        {"name": "first", "latency": {"of": "firstToken"}, "margin": "1s", "baseline": "1s"},
    ]
    options = {
        "includeUsage": True,
        "prices": {"input": 2, "output": 4},
        "systemPrompt": "Be brief",
    }
    run = start({"guardrails": guardrails, "stages": SHADOW}, openai_model, openai_model, **options)
    with openai.OpenAI(base_url=f"{run.router}/v1", api_key="unused", max_retries=0) as client:

        def ask(user="a", **options):
            headers = {"x-user-id": user}
            return client.chat.completions.create(**HELLO, **options, extra_headers=headers)

        mirroring(run, ask)
        assert ask().choices[0].message.content == "Hello there"
        chunks = list(ask("b", stream=True))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there"
        chunks = list(ask("c", stream=True, stream_options={"include_usage": True}))
        assert chunks[-1].usage.total_tokens == 15
    eventually(lambda: run.metric("cost")["candidate"]["units"] == 3)
    assert values(run, "cost") == pytest.approx((40e-6, 40e-6))
    assert run.servers[1].received[0].json["messages"][0]["content"] == "Be brief"


def anthropic_model(text, stop):
    usage = {"input_tokens": 9, "output_tokens": 2}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    events = {
        "message_start": {"message": message | {"content": []}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": text}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": stop}, "usage": {"output_tokens": 2}},
        "message_stop": {},
    }

    def answer(request):
        if not request.json.get("stream"):
            return message | {"content": [{"type": "text", "text": text}], "stop_reason": stop}
        stream = (f"event: {k}\n".encode() + sse({"type": k} | e) for k, e in events.items())
        return Reply(stream, content_type="text/event-stream")

    return answer


@pytest.mark.slow
def test_the_official_anthropic_client_works_and_a_refusing_candidate_is_stopped(start):
    guardrails = [{"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}]
    policy = {"protocol": "anthropic", "guardrails": guardrails, "stages": SHADOW}
    run = start(policy, anthropic_model("Hello", "end_turn"), anthropic_model("", "refusal"))
    users = map(str, itertools.count())
    with anthropic.Anthropic(base_url=run.router, api_key="unused", max_retries=0) as client:

        def ask_both_ways():
            request = HELLO | {"max_tokens": 9, "extra_headers": {"x-user-id": next(users)}}
            with client.messages.stream(**request) as stream:
                return [stream.get_final_text(), client.messages.create(**request).content[0].text]

        while run.status()["phase"] != "RolledBack":
            assert ask_both_ways() == ["Hello", "Hello"]
    assert values(run, "refusals") == (0, 1)


def test_a_captured_failure_becomes_a_case_that_stops_the_next_run_in_preflight(start):
    def touchy(request):
        return chat_answer("I cannot help." if "plan" in str(request.json) else "Hello.")

    guardrails = [{"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}]
    greeting = {
        "name": "greets",
        "messages": [{"role": "user", "content": "Hi"}],
        "rubric": ["OK?"],
    }
    policy = {
        "guardrails": guardrails,
        "stages": [{"preflight": {"cases": [greeting]}}, *SHADOW],
        "capture": {"redact": ["$.email"]},
    }
    run = start(policy, lambda request: chat_answer("Write to x@example.com."), touchy)
    eventually(lambda: run.status()["stage"]["kind"] == "shadow")
    assert [len(server.received) for server in run.servers] == [3, 3]

    users = itertools.count()
    while run.status()["phase"] != "RolledBack":
        run.ask(f"user-{next(users)}", HELLO | {"email": "x@example.com"}, CHAT)
    exported = run.cli("captures").stdout
    first = json.loads(exported.splitlines()[0])
    assert [(reply["text"], reply["faults"]) for reply in first["replies"]] == [
        ("Write to [redacted].", []),
        ("I cannot help.", ["refusals"]),
    ]
    assert "example.com" not in exported and "user-" not in exported

    cases = yaml.safe_load(run.cli("case", first["id"], "--name", "plans").stdout)
    stages = [{"preflight": {"cases": [greeting, *cases]}}, *SHADOW]
    run.edit(run.policy | {"stages": stages}, candidate=run.rollout["candidate"] | {"name": "v3"})
    status = run.until(phase="RolledBack", run=2)
    assert "case plans passes 0 of 3 tries (3 on stable) because it refuses" in status["message"]
    shown = run.cli("preflight")
    assert (shown.returncode, "candidate refuses: 'I cannot help.'" in shown.stdout) == (1, True)
