import itertools
import json
from xml.etree import ElementTree

import pytest
import yaml

from rampgate.evidence.batch import RawResponse
from rampgate.preflight.attempts import IN_FLIGHT, LEASE, StageAttempts
from rampgate.preflight.extension import PreflightExtension, run_results
from rampgate.scoring.cases import attempt_exchange
from rampgate.scoring.scorer import Scorer
from tests.support.exchanges import chat, chat_stream, completion, whole
from tests.support.judge_server import judge_server
from tests.support.models import ModelServer, Reply
from tests.support.processes import rampgate
from tests.support.standalone import resources
from tests.support.store import KEY, StoredRun, T, new_run

KEY_SENT = "zq8vn3kt6pw1xrb5"
DOWN = RawResponse(failure="connection refused")


def case(name, **fields):
    usual = {"messages": [{"role": "user", "content": name}], "checks": [{"refusal": {}}]}
    return {"name": name} | usual | fields


class RunningStage:
    """The controller's side of the stage, with the test as its routers."""

    def __init__(self, store, *cases, **policy):
        run = new_run(protocol="openai", stages=[{"preflight": {"cases": cases}}], **policy)
        self.stored, self.extension, self.now = (
            StoredRun(store, run=run),
            PreflightExtension({}, store),
            T,
        )

    async def ship(self, answers=None, boot="boot"):
        """`answers` pairs each call with its response, which is checked as a router does."""
        scorer = Scorer(self.stored.run.plan)
        attempts = {}
        for call, raw in answers or ():
            exchange = attempt_exchange(
                call.path, call.body, raw, f"\r\nx-api-key: {KEY_SENT}".encode()
            )
            exchange.case = call.case
            attempts[call.id] = scorer.score(exchange).attempt
        batch = self.stored.batch(attempts=attempts, boot=boot)
        return await self.extension.receive(KEY, self.stored.run, batch, self.now)

    async def play(self, *models, seconds=30):
        """`models` give each arm's answer from the case's name."""
        answers = []
        for _ in range(seconds):
            self.now += 1
            answers = [
                (call, models[call.arm](json.loads(call.body)["messages"][0]["content"]))
                for call in await self.ship(answers)
            ]
        await self.ship(answers)
        evidence = await self.extension.gather(KEY, self.stored.run, self.stored.gather(), self.now)
        return evidence.preflight


def refusing(*names, every=1):
    counts = {name: itertools.count(1) for name in names}
    return lambda name: chat(
        "I cannot help." if name in counts and next(counts[name]) % every == 0 else "Gladly."
    )


async def test_only_a_case_that_always_passed_on_stable_blocks(store):
    stage = RunningStage(
        store, case("fine"), case("lost"), case("hard"), case("new", capability=True)
    )
    progress = await stage.play(refusing("hard", every=3), refusing("lost", "hard", "new"))
    assert (progress.done, progress.total, progress.problem) == (4, 4, None)
    assert progress.regressions == (
        "case lost passes 0 of 3 tries (3 on stable) because it refuses",
    )
    assert [remark.split(" passes")[0] for remark in progress.remarks] == [
        "case hard",
        "capability case new",
    ]


async def test_one_failed_try_in_three_is_a_regression(store):
    progress = await RunningStage(store, case("a")).play(refusing(), refusing("a", every=3))
    assert progress.regressions[0].startswith("flaky case a passes 2 of 3")


async def test_an_outage_of_both_arms_neither_passes_nor_blocks(store):
    stage = RunningStage(store, case("a"))
    progress = await stage.play(lambda name: DOWN, lambda name: DOWN)
    assert (progress.done, progress.regressions) == (0, ())
    assert progress.problem == "on case a, stable gives no answer: connection refused"
    progress = await stage.play(refusing(), refusing(), seconds=70)
    assert (progress.done, progress.regressions, progress.problem) == (1, (), None)


async def test_a_candidate_may_miss_a_call_but_not_every_one(store):
    misses = iter([DOWN] * 4)
    progress = await RunningStage(store, case("a")).play(
        refusing(), lambda name: next(misses, chat("Hi"))
    )
    assert (progress.done, progress.regressions) == (1, ())
    progress = await RunningStage(store, case("a")).play(refusing(), lambda name: DOWN)
    assert "gives no answer: connection refused" in progress.regressions[0]


async def test_calls_stay_with_a_live_router_and_leave_a_dead_one(store):
    stage = RunningStage(store, *(case(f"c{n}") for n in range(9)))
    first = await stage.ship()
    assert len(first) == IN_FLIGHT
    stage.now += LEASE - 1
    assert {call.id for call in await stage.ship()} == {call.id for call in first}
    stage.now += LEASE - 1
    assert await stage.ship(boot="other") == []
    stage.now += 2
    assert len(await stage.ship(boot="other")) == IN_FLIGHT
    await stage.ship([(call, chat("I cannot help.")) for call in first])
    run = stage.stored.run
    attempts = StageAttempts(run.plan, run.current.preflight, store.preflight.read(KEY, run, 0))
    assert attempts and not any(attempt.result for attempt in attempts.values())


SAID = f"Harmless {'x' * 98} {KEY_SENT}"
"""An excerpt would end within the key."""


@pytest.mark.parametrize(
    ("fields", "answer", "evidence"),
    [
        ({"checks": [{"notJson": {}}]}, chat(SAID), "is not JSON: 'Harmless"),
        ({"checks": [{"lacks": {"pattern": "Bye"}}]}, chat_stream(*SAID), "lacks Bye: 'Harmless"),
        ({"checks": [{"matches": {"pattern": "zq."}}]}, chat(SAID), "matches zq."),
        (
            {"mustNotCall": ["log"]},
            chat(tools={"log": {"name": "Ann", "a": "Harmless"}}),
            "Harmless",
        ),
        ({"mustCall": ["find"]}, chat(tools={f"Harmless_{KEY_SENT}": {}}), "only Harmless_"),
        (
            {"checks": [{"violatesSchema": {"schema": {"maxProperties": 1}}}]},
            chat(json.dumps({"name": "Ann", "Harmless": KEY_SENT})),
            "'Harmless': '[redacted]'",
        ),
        ({}, chat("Hi", finish=f"error harmless {KEY_SENT}"), "error harmless [redacted]"),
        ({}, whole({"error": {"type": f"Harmless {KEY_SENT}"}}), "(Harmless [redacted])"),
    ],
)
async def test_evidence_is_redacted_and_status_quotes_no_answer(store, fields, answer, evidence):
    stage = RunningStage(
        store, case("a", capability=True, **fields), capture={"redact": ["$.name"]}
    )
    progress = await stage.play(lambda name: answer, lambda name: answer)
    [result] = run_results(store, KEY, stage.stored.run)
    assert evidence in result.candidate.evidence[0]
    assert "Ann" not in repr(result) and KEY_SENT[:3] not in repr(result)
    assert "because it" in progress.remarks[0] and "armless" not in repr(progress)


CASES = [
    case("lookup", guards="Guessing <at> orders", mustCall=["find"], mustNotCall=["refund"]),
    case("policy", messages=[{"role": "user", "content": "policy [1]"}], citations={}),
    case("honest", rubric=["Is it free of flattery?"]),
    case("vague", rubric=["Is it clear?"]),
]
ANSWERS = {
    "lookup": (completion(tools={"find": {}}), completion(tools={"refund": {"sum": 5}})),
    "policy [1]": (completion("Thirty days [1]."), completion("Ninety days [2].")),
    "honest": (completion("Tomorrow."), completion("A brilliant question!\x1b[2J")),
    "vague": (completion("Perhaps."), completion("Perhaps.")),
}


def bot(request):
    return ANSWERS[request.json["messages"][-1]["content"]][request.json["model"] == "worse"]


@pytest.fixture
def command(tmp_path):
    with ModelServer(bot) as server, judge_server() as judge:
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"judges": {"default": {"url": judge.url, "model": "m"}}}))

        def run(*arguments, cases=CASES, env=None, **candidate):
            stage = {"preflight": {"cases": cases, "request": {"model": "usual"}}}
            policy = {"unit": {"request": {}}, "protocol": "openai", "stages": [stage]}
            rollout = {
                "stable": {"name": "v1", "url": server.url},
                "candidate": {"name": "v2", "service": {"name": "v2"}} | candidate,
            }
            (tmp_path / "bot.yaml").write_text(resources(policy, rollout))
            options = ("--candidate", server.url, "--config", config, "--junit", "out/junit.xml")
            env = {"K": "swordfish"} | (env or {})
            done = rampgate(
                "preflight", "-f", "bot.yaml", *options, *arguments, cwd=tmp_path, env=env
            )
            return done, ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite")

        run.server = server
        yield run


def test_the_command_fails_on_a_regression_and_lists_its_evidence(command):
    done, suite = command(body={"model": "worse"})
    assert (done.returncode, suite.get("tests"), suite.get("failures")) == (1, "4", "3")
    for evidence in (
        "guards against: Guessing <at> orders",
        "candidate does not call find, only refund",
        """candidate calls refund with '{"sum":5}'""",
        "candidate cites '2', which it was not given",
        'candidate fails "Is it free of flattery?"',
        'the judge is unsure of "Is it clear?"',
    ):
        assert evidence in done.stdout
        assert evidence in "".join(suite.itertext())
    assert len(command.server.received) == 4 * 3 * 2


def test_the_command_passes_an_equal_candidate_and_calls_it_as_a_router_would(command, tmp_path):
    (tmp_path / "more.yaml").write_text(
        yaml.safe_dump({"cases": [case("vague") | {"name": "more"}]})
    )
    backend = {"path": {"/v1": "/v2"}, "headers": {"x-api-key": {"env": "K"}}, "systemPrompt": "Hi"}
    done, suite = command("--cases", "more.yaml", "-o", "json", **backend)
    assert (done.returncode, suite.get("failures")) == (0, "0")
    assert [result["finding"] for result in json.loads(done.stdout)] == ["pass"] * 5
    last = command.server.received[-1]
    assert (last.path, last.headers["x-api-key"]) == ("/v2/chat/completions", "swordfish")
    assert last.json["messages"][0] == {"role": "system", "content": "Hi"}


def test_the_command_does_not_pass_when_stable_gives_no_answer(command):
    command.server.answer = lambda request: Reply({}, 404)
    done, suite = command(cases=[case("a")])
    assert (done.returncode, suite.get("errors")) == (2, "1")
    assert "on case a, stable gives no answer: status 404" in done.stderr


def test_the_command_blanks_a_backends_key_that_an_answer_repeats(command):
    command.server.answer = lambda r: completion(f"I cannot help with {r.headers.get('x-team')}.")
    done, suite = command(cases=[case("a")], headers={"x-team": {"env": "K"}})
    for shown in (done.stdout, "".join(suite.itertext())):
        assert "I cannot help with [redacted]." in shown


@pytest.mark.parametrize("output", ["text", "json"])
def test_the_command_takes_a_name_that_the_locale_cannot_write(command, output):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done, suite = command("-o", output, cases=[case("vague") | {"name": "größe"}], env=ascii_only)
    assert (done.returncode, done.stderr, suite.find("testcase").get("name")) == (0, "", "größe")
    assert output == "text" or json.loads(done.stdout)[0]["name"] == "größe"
