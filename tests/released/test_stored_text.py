"""Text that release 0.1.0 stored, or that its routers send, is redacted before anyone reads it."""

import contextlib
import json

import httpx
import pytest

from tests.released.release import released_source
from tests.support.exchanges import completion
from tests.support.judge_server import leaning
from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually
from tests.support.standalone import Standalone
from tests.support.tenant import ControllerProcess, RouterProcess

KEY, PASSWORD, CARD = "zq8vn3kt6pw1xrb5", "swordfish", "4111 1111 1111 1111"
SECRETS = {KEY, PASSWORD, CARD}
SAID = f"harmless {KEY} password={PASSWORD} {CARD}"
CHAT = "/v1/chat/completions"
ASKED = {"messages": [{"role": "user", "content": f"My card is {CARD}"}]}
CASES = [
    {"name": "short", "checks": [{"matches": {"pattern": "harm.*"}}]},
    {"name": "kind", "rubric": ["Is it kind?"]},
]
PREFLIGHT = {"preflight": {"cases": [each | {"request": {"model": "m"}} for each in CASES]}}
SHADOW = [{"shadow": {"percent": 100, "duration": "1h"}}, {"canary": {"percent": 50}}]
POLICY = {
    "unit": {"header": "x-user-id"},
    "protocol": "openai",
    "guardrails": [
        {"name": "kind", "judge": {"question": "Is it kind?", "sample": 100}, "margin": "40pp"},
        {"name": "right", "label": {"jsonPath": "$.choices[0].message.content"}, "margin": "40pp"},
        {"name": "moved", "drift": {"of": "classes"}, "margin": "40pp"},
    ],
    "stages": [PREFLIGHT, *SHADOW],
    "interval": "200ms",
}


def found(text):
    return {secret for secret in SECRETS if secret in text}


def quoting_judge(request):
    answer = leaning(0.98)
    answer["choices"][0]["message"]["content"] = f"Yes. {request.json['messages'][-1]['content']}"
    return answer


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """The judge, the two backends and the controller's option."""
    monkeypatch.setenv("TEAM", KEY)
    with ModelServer(lambda _: completion(SAID)) as model, ModelServer(quoting_judge) as judge:
        config = tmp_path / "config.json"
        config.write_text(json.dumps({"judges": {"default": {"url": judge.url, "model": "m"}}}))
        keyed = {"url": model.url, "headers": {"x-team": {"env": "TEAM"}}}
        candidate = keyed | {"name": "v2", "body": {"model": "v2"}}
        backends = {"stable": keyed | {"name": "v1"}, "candidate": candidate}
        yield judge, backends, f"--config={config}"


def released(folder, policy, backends, option):
    return Standalone(folder, policy, backends, option, env={"PYTHONPATH": str(released_source())})


def read(run, *paths):
    return {path: run.client.get(run.api + path).raise_for_status().text for path in paths}


def grade_one(run):
    eventually(lambda: run.ask(1, ASKED, CHAT) and run.client.get(f"{run.api}/review").json())


@pytest.mark.slow
def test_what_the_release_stored_is_shown_and_judged_redacted(outside, tmp_path):
    judge, backends, option = outside
    for_reviewers = ("/captures", "/review?kind=labelled", "/preflight")
    for_viewers = ("", "/history", "/report")
    with released(tmp_path, POLICY, backends, option) as old:
        eventually(lambda: old.status()["stage"]["kind"] == "shadow")
        grade_one(old)
        first = old.client.get(f"{old.api}/review").json()[0]["id"]
        old.client.post(f"{old.api}/review/{first}", json={"label": True}).raise_for_status()
        judge.answer = lambda request: Reply({}, 503)
        asked = len(judge.received)
        eventually(lambda: old.ask(1, ASKED, CHAT) and len(judge.received) > asked, interval=0.5)
        assert all(found(text) == SECRETS for text in read(old, *for_reviewers).values())
    judge.received.clear()
    judge.answer = quoting_judge
    with Standalone(tmp_path, POLICY, backends, option) as new:
        queued = eventually(lambda: judge.received)[0].body.decode()
        for text in (queued, *read(new, *for_reviewers).values()):
            assert "harmless" in text and not found(text)
        assert not any("harmless" in text for text in read(new, *for_viewers).values())


@pytest.mark.slow
def test_the_releases_messages_lose_their_quotations(outside, tmp_path):
    _, backends, option = outside
    paths = ("", "/history", "/report")
    with ModelServer(lambda _: completion("Fine.")) as fine:
        backends["stable"]["url"] = fine.url
        with released(tmp_path, POLICY, backends, option) as old:
            old.until(reason="PreflightFailed")
            eventually(lambda: all(map(found, read(old, *paths).values())))
    with Standalone(tmp_path, POLICY, backends, option) as new:
        for text in read(new, *paths).values():
            assert "case short passes 0 of 3" in text and "harmless" not in text


@pytest.mark.slow
def test_answers_that_the_release_kept_with_no_captures_go(outside, tmp_path):
    _, backends, option = outside
    policy = POLICY | {"stages": SHADOW, "capture": {"samples": 0}}
    with released(tmp_path, policy, backends, option) as old:
        grade_one(old)
    with Standalone(tmp_path, policy, backends, option) as new:
        eventually(lambda: read(new, "/review") == {"/review": "[]"})
        files = list(tmp_path.rglob("*.db*"))
        eventually(lambda: files and not any(b"My card is" in f.read_bytes() for f in files))


def test_what_a_released_router_sends_is_redacted_before_it_is_stored(
    outside, tenant, tmp_path, monkeypatch
):
    judge, backends, option = outside
    database = f"sqlite:///{tmp_path}/rampgate.db"
    with contextlib.ExitStack() as stack:
        controller = ControllerProcess(tenant.cluster, database, "--external-routers", option)
        stack.enter_context(controller)
        tenant.apply(POLICY, **backends)
        tenant.until(run=1)
        monkeypatch.setenv("PYTHONPATH", str(released_source()))
        router = stack.enter_context(RouterProcess(tenant, controller.url, tmp_path))
        eventually(lambda: tenant.status()["stage"]["kind"] == "shadow")

        def judged():
            httpx.post(router.url + CHAT, json=ASKED, headers={"x-user-id": "someone"})
            return any(b"My card is" in request.body for request in judge.received)

        eventually(judged, interval=0.5)
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("*.db*"))
        for text in (stored, b"".join(request.body for request in judge.received)):
            assert b"harmless" in text and not found(text.decode("latin-1"))
