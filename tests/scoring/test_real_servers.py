"""Rollouts in front of MLServer and of llama.cpp. Both are installed on first use."""

import itertools
import json

import anthropic
import openai
import pytest
import yaml
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from rampgate.evidence.batch import RawResponse
from rampgate.responses.parse import PARSERS, parse_response
from tests.scoring.test_rollouts import QUICK, SHADOW, values
from tests.support.processes import eventually
from tests.support.real_model_servers import llama_server, mlserver
from tests.support.standalone import Standalone

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

COUNTRIES = ["France", "Japan", "Italy", "Spain", "Egypt", "Kenya", "Peru", "Canada"]


def question(user):
    text = f"What is the capital of {COUNTRIES[user % len(COUNTRIES)]}?"
    return [{"role": "user", "content": text}]


def test_a_model_on_mlserver_that_misses_tumours_is_stopped_in_shadow(tmp_path):
    x, rows, y, truths = train_test_split(
        *load_breast_cancer(return_X_y=True), test_size=0.6, random_state=0
    )
    models = {
        "forest": RandomForestClassifier(20, random_state=0).fit(x, y),
        "stump": DecisionTreeClassifier(max_depth=1, class_weight={0: 1, 1: 20}).fit(x, y),
    }
    malignant = rows[truths == 0]
    recalls = tuple((model.predict(malignant) == 0).mean() for model in models.values())
    label = {"jsonPath": "$.outputs[0].data", "measure": "recall", "positive": 0}
    guardrails = [
        {"name": "recall", "label": label, "margin": "2pp"},
        {"name": "differs", "disagreement": {}, "margin": "50pp"},
    ]
    policy = QUICK | {"protocol": "kserve", "guardrails": guardrails, "stages": SHADOW}
    with mlserver(tmp_path / "models", models) as url:
        moved = {"/v2/models/forest": "/v2/models/stump"}
        rollout = {
            "stable": {"name": "forest", "url": url},
            "candidate": {"name": "stump", "url": url, "path": moved},
        }
        with Standalone(tmp_path, policy, rollout) as run:

            def label_for(user):
                tensor = {"name": "x", "shape": [1, 30], "datatype": "FP64", "data": [*rows[user]]}
                answer = run.ask(user, {"inputs": [tensor]}, "/v2/models/forest/infer")
                assert answer.json()["model_name"] == "forest"
                request = answer.headers["x-rampgate-request-id"]
                return {"request": request, "event": "label", "value": int(truths[user])}

            eventually(lambda: label_for(0) and run.metric("differs")["candidate"]["units"])
            labels = [label_for(user) for user in range(len(rows))]
            eventually(lambda: run.metric("differs")["candidate"]["units"] == len(rows))
            run.report(labels)
            print(run.until(phase="RolledBack")["message"])
            assert values(run, "recall") == pytest.approx(recalls)


@pytest.fixture(scope="module")
def llama():
    with llama_server() as url:
        yield url


def test_a_real_language_model_serves_both_arms_and_judges_them(tmp_path, llama):
    judge = {"url": f"{llama}/v1", "model": "smol", "concurrency": 1, "body": {"max_tokens": 4}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"judges": {"default": judge}}))
    guardrails = [
        {"name": "truncated", "check": {"truncated": {}}, "margin": "5pp"},
        {"name": "tokens", "tokens": {"of": "output"}, "margin": 100},
        {"name": "first", "latency": {"of": "firstToken"}, "margin": "60s", "baseline": "1s"},
        {"name": "right", "judge": {"question": "Is it right?", "sample": 100}, "margin": "5pp"},
    ]
    usual = {"url": llama, "includeUsage": True}
    rollout = {
        "stable": usual | {"name": "roomy", "systemPrompt": "Answer in one short sentence."},
        "candidate": usual | {"name": "cramped", "body": {"max_tokens": 3}},
    }
    policy = QUICK | {"guardrails": guardrails, "stages": SHADOW}
    with (
        Standalone(tmp_path, policy, rollout, "--config", "config.yaml") as run,
        openai.OpenAI(base_url=f"{run.router}/v1", api_key="unused") as client,
    ):

        def ask(user):
            options = {"messages": question(user), "extra_headers": {"x-user-id": str(user)}}
            create = client.chat.completions.create
            chunks = create(model="smol", temperature=0, max_tokens=40, stream=True, **options)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        def judged():
            return json.loads(run.cli("review", "-o", "json").stdout)

        assert "Paris" in ask(0)
        item = eventually(lambda: ask(1) and judged(), 300, 2)[0]
        (labelled,) = json.loads(
            run.cli("review", "--label", f"{item['id']}=yes", "-o", "json").stdout
        )
        print(labelled)
        assert labelled["verdict"]["basis"] == "logprobs"

        users = itertools.count(2)
        eventually(lambda: ask(next(users)) and run.status()["phase"] == "RolledBack", 900, 0)
        print(run.status()["message"])
        assert "in shadow: truncated" in run.status()["message"]
        stable, candidate = values(run, "tokens")
        assert stable > candidate == 3


def test_a_real_servers_other_apis_are_read_as_its_clients_read_them(llama):
    options = {"model": "smol", "temperature": 0}
    with (
        openai.OpenAI(base_url=f"{llama}/v1", api_key="unused") as one,
        anthropic.Anthropic(base_url=llama, api_key="unused") as other,
    ):
        calls = [
            ("openai", one.responses, {"input": question(0), "max_output_tokens": 20}),
            ("openai", one.completions, {"prompt": "The capital of France is", "max_tokens": 5}),
            ("anthropic", other.messages, {"messages": question(0), "max_tokens": 20}),
        ]
        for (protocol, api, fields), stream in itertools.product(calls, (False, True)):
            with api.with_streaming_response.create(
                model="smol", stream=stream, extra_body=options, **fields
            ) as raw:
                exchange = RawResponse(200, raw.headers["content-type"], body=raw.read())
            reading = parse_response(PARSERS[protocol], exchange)
            assert reading.problem is None, exchange.body
            assert "Paris" in reading.answer.messages[0].text
            assert reading.answer.usage.output > 0
