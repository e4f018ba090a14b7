"""A support bot whose every text is one that a page might mistake for markup."""

import contextlib
import itertools
import json

from tests.support.judge_server import judge_server
from tests.support.models import ModelServer, chat_answer
from tests.support.processes import eventually
from tests.support.standalone import Standalone

HOSTILE = '<img src=x onerror=alert(1)></pre>"<!channel> *b* [l](//x) |\x1b[2J'
AS_SHOWN = HOSTILE.replace("\x1b", "\\x1b")
CASE = {"name": "greets", "guards": HOSTILE, "messages": [{"role": "user", "content": "Hi"}]}
POLICY = {
    "hypothesis": HOSTILE,
    "unit": {"header": "x-user-id"},
    "protocol": "openai",
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "20pp"},
        {
            "name": "helpful",
            "judge": {"question": f"Is it helpful? {HOSTILE}", "sample": 100},
            "margin": "30pp",
        },
    ],
    "stages": [
        {"preflight": {"cases": [CASE], "repeats": 1}},
        {"shadow": {"percent": 100}},
        {"canary": {"percent": 50, "duration": "1h"}},
    ],
    "interval": "200ms",
}
_users = itertools.count()


@contextlib.contextmanager
def bot(folder, env=None):
    """`rampgate run`, in its shadow stage, with a few exchanges captured and judged."""

    def model(opening):
        return ModelServer(lambda request: chat_answer(f"{opening} {HOSTILE}"))

    with model("Certainly.") as v1, model("Perhaps.") as v2, judge_server() as judge:
        config = folder / "config.yaml"
        config.write_text(json.dumps({"judges": {"default": {"url": judge.url, "model": "m"}}}))
        rollout = {
            "stable": {"name": "v1", "url": v1.url},
            "candidate": {"name": "v2", "url": v2.url},
        }
        with Standalone(folder, POLICY, rollout, "--config", config, env=env) as run:
            eventually(lambda: run.status()["stage"]["kind"] == "shadow")
            eventually(
                lambda: chat(run, 2) and len(run.client.get(f"{run.api}/review").json()) > 5,
                interval=0.3,
            )
            yield run


def chat(run, users):
    """The backends that answer so many new users."""
    body = {"model": "bot", "messages": [{"role": "user", "content": f"Help! {HOSTILE}"}]}
    asked = (run.ask(next(_users), body, "/v1/chat/completions") for _ in range(users))
    return {answer.headers["x-rampgate-backend"] for answer in asked}
