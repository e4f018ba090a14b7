"""Secrets in every place that an exchange has, through every feature that keeps or sends text.

Each stands beside a harmless word, which must be found where the text goes. So a test that looked
in the wrong place, or whose secrets never arrived, would fail.
"""

import contextlib
import json
import re
from urllib.parse import quote

import httpx
import pytest

from tests.support.cluster import cluster  # noqa: F401
from tests.support.exchanges import completion, delta, sse
from tests.support.judge_server import leaning
from tests.support.models import ModelServer, Reply
from tests.support.planted_secrets import (
    BODY,
    ECHOED,
    HARMLESS,
    HEADERS,
    NAMED,
    SECRETS,
    TARGET,
    beside,
    fields,
    leaks,
)
from tests.support.processes import eventually
from tests.support.tenant import NAME, ControllerProcess, RouterProcess, tenant  # noqa: F401

ANSWERS = ("whole", "stream", "tool", "error", "page", "ending", "broken")


def model(request):
    """It repeats every secret that it could know, in the kind of answer that is asked for."""
    kind = request.json["model"]
    known = ["stable", "candidate", "setcookie"]
    if "metadata" in request.json:
        known = [*ECHOED, *NAMED, "card", "provider", "jwt"]
    said = " ".join([f"harmless.{kind}", *map(beside, known), beside("prose", "api_key={}")])
    said += " " + quote(SECRETS["stable"], safe="") + json.dumps(said).replace("/", "\\/")
    events = [delta(content=said[at : at + 5]) for at in range(0, len(said), 5)]
    reply = {
        "whole": Reply(completion(said)),
        "stream": Reply(sse(*events, delta("stop"), "[DONE]"), content_type="text/event-stream"),
        "tool": Reply(completion(said, tools={"send": fields("call", "refreshToken")})),
        "error": Reply({"error": {"message": said}}, 401),
        "page": Reply(f"<p>{said}</p>".encode(), 500, "text/html"),
        "ending": Reply(completion(said, finish=f"error {SECRETS['candidate']}")),
        "broken": Reply(
            sse(*events, {"error": {"type": SECRETS["stable"]}}), 200, "text/event-stream"
        ),
    }[kind]
    reply.headers["set-cookie"] = f"visit={quote(SECRETS['setcookie'], safe='')}; Path=/"
    return reply


def judge(request):
    """It quotes its own key, and first in an error."""
    key = request.headers["authorization"].split()[1]
    if "erred" not in vars(judge):
        judge.erred = True
        return {"error": {"type": f"harmless.judge {key}"}}
    answer = leaning(0.02)
    answer["choices"][0]["message"]["content"] = f"No. I was sent {key} harmless.judge"
    return answer


def case(name, kind, **more):
    return {
        "name": name,
        "messages": [{"role": "user", "content": "Hi"}],
        "request": {"model": kind},
    } | more


WARNS = {"margin": "40pp", "action": "warn"}
PREDICTION = "$.choices[0].message.content"
CASES = [
    case("json", "stream", checks=[{"notJson": {}}]),
    case("tools", "tool", mustNotCall=["send"]),
    case("rubric", "whole", rubric=["Is it brief?"]),
    case("fails", "ending", capability=True),
]
POLICY = {
    "unit": {"header": "x-user-id"},
    "protocol": "openai",
    "guardrails": [
        {"name": "errors", "errors": {}} | WARNS,
        {"name": "brief", "judge": {"question": "Is it brief?", "sample": 100}} | WARNS,
        {"name": "right", "label": {"jsonPath": "$.choices[0].message.role"}} | WARNS,
        {"name": "moved", "drift": {"of": "classes", "jsonPath": PREDICTION}} | WARNS,
        {"name": "text", "label": {"jsonPath": PREDICTION, "event": "text"}} | WARNS,
    ],
    "stages": [
        {"preflight": {"cases": CASES, "repeats": 1}},
        {"shadow": {"percent": 100, "duration": "1h"}},
        {"canary": {"percent": 50}},
    ],
    "capture": {"redact": ["$.metadata.name"]},
    "interval": "200ms",
}


class Installation:
    """A controller, a router and all that they call, against a real API server."""

    def __init__(self, tenant, stack, folder):  # noqa: F811
        self.tenant, self.folder = tenant, folder
        self.model, self.judge, self.receiver = (
            stack.enter_context(ModelServer(answer)) for answer in (model, judge, lambda _: {})
        )
        hook = {"webhook": {"url": self.receiver.url, "secret": {"env": "HOOK"}}}
        config = {
            "judges": {"default": {"url": self.judge.url, "model": "m", "key": {"env": "JUDGE"}}},
            "notifiers": {"hook": hook | {"namespaces": ["*"], "default": True}},
        }
        (folder / "config.json").write_text(json.dumps(config))
        database = f"sqlite:///{folder}/rampgate.db"
        options = ("--external-routers", f"--config={folder}/config.json")
        self.controller = stack.enter_context(ControllerProcess(tenant.cluster, database, *options))
        self.client = stack.enter_context(httpx.Client(timeout=60))
        self._stack = stack

    def start(self, policy, **candidate):
        stable, own = (
            {"name": name, "url": self.model.url, "headers": {"x-team": {"env": name.upper()}}}
            for name in ("stable", "candidate")
        )
        self.tenant.apply(policy, stable=stable, candidate=own | candidate)
        self.tenant.until(run=1)
        router = RouterProcess(self.tenant, self.controller.url, self.folder)
        self.router = self._stack.enter_context(router)

    def ask(self, kind):
        headers = HEADERS | {"x-user-id": "someone"}
        self.client.post(self.router.url + TARGET, json=BODY | {"model": kind}, headers=headers)

    def get(self, path):
        rollout = f"{self.controller.url}/v1/rollouts/{self.tenant.namespace}/{NAME}"
        admin = {"authorization": f"Bearer {self.tenant.cluster.token}"}
        return self.client.get(rollout + path, headers=admin).raise_for_status().text

    def database(self):
        return b"".join(file.read_bytes() for file in self.folder.glob("*.db*")).decode("latin-1")

    def for_reviewers(self):
        return {
            "database": self.database(),
            "judge": "".join(request.body.decode() for request in self.judge.received),
            **{path: self.get(f"/{path}") for path in ("captures", "review?limit=99", "preflight")},
        }

    def for_viewers(self):
        return {
            "status": json.dumps(self.tenant.status()),
            "events": json.dumps(self.tenant.events()),
            "history": self.get("/history"),
            "html report": self.get("/report"),
            "markdown report": self.get("/report?format=markdown"),
            "notifications": "".join(request.body.decode() for request in self.receiver.received),
            "controller's log": self.controller.process.output,
            "router's log": self.router.process.output,
            "router's cache": "".join(f.read_text() for f in self.folder.glob("routing-*")),
        }


@pytest.fixture
def up(tenant, tmp_path, monkeypatch):  # noqa: F811
    for name in ("stable", "candidate", "judge"):
        monkeypatch.setenv(name.upper(), SECRETS[name])
    monkeypatch.setenv("HOOK", "signing")
    monkeypatch.setenv("RAMPGATE_LOG_LEVEL", "debug")
    with contextlib.ExitStack() as stack:
        yield Installation(tenant, stack, tmp_path)


def test_the_search_finds_each_secret_in_an_exchange_that_is_not_redacted():
    exchange = json.dumps([HEADERS, TARGET, BODY, list(map(beside, SECRETS))])
    for secret in SECRETS.values():
        assert leaks({"escaped": exchange}) >= leaks({"escaped": secret}) != set()


def test_no_secret_is_kept_shown_or_sent(up):
    up.start(POLICY)
    eventually(lambda: up.tenant.status()["stage"]["kind"] == "shadow", timeout=120)

    def all_kept():
        for kind in set(ANSWERS) - set(re.findall(r'"model":"(\w+)"', up.get("/captures"))):
            up.ask(kind)
        return set(HARMLESS.findall(up.get("/review?limit=99"))) >= {"whole", "stream", "tool"}

    eventually(lambda: all_kept() and up.get("/captures").count("\n") >= len(ANSWERS), interval=1)
    up.tenant.command(rollback={"reason": "enough"})
    up.tenant.until(phase="RolledBack")
    eventually(lambda: "enough" in up.for_viewers()["notifications"], interval=1)

    kept, shown = up.for_reviewers(), up.for_viewers()
    assert leaks(kept | shown) == set()
    in_exchanges = {*SECRETS} - {"judge", "path"}
    for name, expected in {
        "database": {*in_exchanges, *ANSWERS, "path", "judge"} - {"page"},
        "captures": {*in_exchanges, *ANSWERS, "path"} - {"page"},
        "judge": {*in_exchanges, "whole", "stream", "tool"},
        "review?limit=99": in_exchanges,
        "preflight": {"stream", "call", "judge", "stable", "candidate"},
    }.items():
        assert expected - set(HARMLESS.findall(kept[name])) == set(), name
    assert {name for name, text in shown.items() if "harmless" in text} == set()


def test_viewers_learn_of_a_regression_and_see_none_of_its_text(up):
    cases = [case("keeps-quiet", "whole", mustNotCall=["send"])]
    stages = [{"preflight": {"cases": cases}}, *POLICY["stages"][1:]]
    up.start(POLICY | {"stages": stages}, body={"model": "tool"})
    up.tenant.until(reason="PreflightFailed", timeout=120)

    def all_told():
        shown = up.for_viewers()
        told = {name for name, text in shown.items() if "because it calls send" in text}
        assert told | {"router's cache", "router's log"} == shown.keys()
        return shown

    shown = eventually(all_told, interval=1)
    assert "routing changed" in shown["router's log"] and "stable" in shown["router's cache"]
    assert "harmless.call" in up.get("/preflight")
    assert leaks(up.for_reviewers() | shown) == set()
    assert {name for name, text in shown.items() if "harmless" in text} == set()


def test_no_secret_is_kept_from_a_stream_or_a_page_of_no_known_protocol(up):
    stages = [{"shadow": {"percent": 100, "duration": "1h"}}, {"canary": {"percent": 50}}]
    errors = POLICY["guardrails"][:2]
    up.start(POLICY | {"protocol": "json", "guardrails": errors, "stages": stages, "capture": {}})

    def replies():
        for kind in ("stream", "page"):
            up.ask(kind)
        captures = map(json.loads, up.get("/captures").splitlines())
        by_kind = {each["request"]["model"]: each["replies"][-1]["text"] for each in captures}
        return by_kind["stream"], by_kind["page"]

    stream, page = eventually(replies, interval=1)
    joined = "".join(re.findall(r'"content":"((?:[^"\\]|\\.)*)"', stream))
    found = leaks(up.for_reviewers() | up.for_viewers() | {"joined": joined})
    assert {part for _, part in found} == set(SECRETS["policy"].split("/"))  # No path names it.
    for text in (joined, page):
        assert set(HARMLESS.findall(text)) >= {*ECHOED, *NAMED, "card", "prose"}


def test_with_no_captures_nothing_outlasts_its_grading(up):
    up.judge.answer = lambda request: Reply({}, 503)
    stages = POLICY["stages"][1:]
    up.start(POLICY | {"stages": stages, "capture": {"samples": 0}})
    eventually(lambda: up.ask("whole") or "harmless.whole" in up.database(), interval=1)
    up.judge.answer = lambda request: leaning(0.98)
    eventually(lambda: "harmless" not in up.database(), timeout=120, interval=0.5)
    assert "harmless.whole" in up.for_reviewers()["judge"]
    assert up.get("/review") == "[]"
    up.tenant.until(saying="in a run whose `capture.samples` is above 0")
