"""`rampgate run` and the commands, as a user drives them."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually, free_port, rampgate
from tests.support.standalone import Standalone, resources

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "5pp"}],
    "stages": [{"canary": {"percent": 50}}, {"approval": {}}],
    "interval": "200ms",
}
LONG_STAGE = {"stages": [{"canary": {"percent": 50, "duration": "1h"}}]}
BOUGHT = {
    "name": "bought",
    "outcome": {"event": "bought", "window": "20s", "aggregate": "sum"},
    "better": "higher",
    "margin": 1,
}


@pytest.fixture
def models():
    with ModelServer() as one, ModelServer() as two:
        yield one, two


def rollout(models):
    one, two = models
    return {"stable": {"name": "v1", "url": one.url}, "candidate": {"name": "v2", "url": two.url}}


def backends(run, users):
    return [run.ask(user).headers["x-rampgate-backend"] for user in users]


def await_split(run):
    eventually(lambda: set(backends(run, range(20))) == {"v1", "v2"})


@pytest.mark.slow
def test_on_call_and_ci_drive_a_rollout_from_the_command_line(tmp_path, models):
    with Standalone(tmp_path, POLICY, rollout(models)) as run:
        await_split(run)
        early = run.cli("approve")
        assert (early.returncode, "awaits no approval" in early.stderr) == (1, True)
        assert "Holding" in run.cli("pause", "--reason", "lunch [bold]\x1b[2J").stdout
        backends(run, range(600))
        assert run.cli("resume").returncode == 0
        run.until(reason="AwaitingApproval")
        assert run.cli("wait", "--timeout", "0s").returncode == 1

        eventually(lambda: run.metric("errors")["candidate"]["requests"] == len(models[1].received))
        shown = run.cli("status").stdout
        assert all(word in shown for word in ("✓ canary 50%", "errors", "margin 5 pp", "clear"))
        assert "state" not in json.loads(run.cli("status", "-o=json").stdout)

        assert run.cli("approve").returncode == 0
        assert run.cli("wait").returncode == 0
        assert set(backends(run, range(20))) == {"v2"}

        for _ in range(2):
            assert run.cli("rollback", "--reason", "INC-42").returncode == 0
            assert set(backends(run, range(20))) == {"v1"}
        assert run.cli("wait").returncode == 1
        assert "RolledBack" in rampgate("--server", run.admin, "list").stdout

        assert run.cli("retry").returncode == 0
        assert run.cli("promote").returncode == 2
        assert run.cli("promote", "--force", "--reason", "launch day").returncode == 0
        history = run.cli("history").stdout
        assert all(words in history for words in ("INC-42", "override", r"lunch [bold]\x1b[2J"))


def test_edits_to_the_file_are_followed_and_a_broken_one_changes_nothing(tmp_path, models):
    failing = ModelServer(lambda request: Reply(status=500))
    with failing, Standalone(tmp_path, POLICY, rollout(models)) as run:
        await_split(run)
        run.file.write_text("spec: [")
        eventually(lambda: "line 1" in run.status()["warnings"][-1])
        assert (run.status()["run"], set(backends(run, range(40)))) == (1, {"v1", "v2"})

        run.edit(candidate={"name": "v3", "url": failing.url})
        users = itertools.count()
        eventually(lambda: run.ask(next(users)) and run.status()["phase"] == "RolledBack")
        assert run.status()["run"] == 2
        assert "errors" in run.status()["message"]
        assert len(failing.received) < 60


def test_the_answer_and_the_status_name_an_event_that_no_metric_does(tmp_path, models):
    with Standalone(tmp_path, POLICY | {"guardrails": [BOUGHT]}, rollout(models)) as run:
        run.until(run=1)
        assert run.report({"unit": 1, "event": " Bought\n"}) == {"stored": 1, "duplicate": 0}
        assert run.report({"unit": 1, "event": "<b>buy"})["unknownEvents"] == {"<b>buy": 1}
        eventually(lambda: any("'<b>buy' (1)" in line for line in run.status()["warnings"]))


def test_after_kill_9_the_run_goes_on_with_the_same_arms_and_each_outcome_once(tmp_path, models):
    policy = POLICY | LONG_STAGE | {"guardrails": [BOUGHT]}
    users = range(1000, 1300)
    with Standalone(tmp_path, policy, rollout(models)) as run:
        eventually(lambda: run.status()["stage"]["percent"] == 50)
        eventually(lambda: run.ask("").status_code == 200)
        arms = backends(run, users)
        before = run.status()
        acknowledged, now = [], time.time()

        def outcome(user):
            return {"unit": user, "event": "bought", "value": 2, "id": f"order-{user}", "time": now}

        def report():
            with httpx.Client(verify=False) as client, pytest.raises(httpx.TransportError):
                for user in itertools.cycle(users):
                    client.post(f"{run.api}/outcomes", json=outcome(user)).raise_for_status()
                    acknowledged.append(user)

        reporter = threading.Thread(target=report)
        reporter.start()
        eventually(lambda: len(acknowledged) > 100, interval=0.001)
        run.process.kill()
        reporter.join()
        run.start()

        after = run.status()
        assert [after[f] for f in ("run", "planHash")] == [before[f] for f in ("run", "planHash")]
        assert backends(run, users) == arms
        assert run.report([outcome(user) for user in acknowledged])["stored"] == 0
        run.report([outcome(str(user)) for user in users])

        def settled():
            metric = run.metric("bought")
            return (
                metric["control"]["units"] + metric["candidate"]["units"] == len(users) and metric
            )

        bought = eventually(settled)
        assert bought["candidate"]["units"] == arms.count("v2")
        assert (bought["control"]["value"], bought["candidate"]["value"]) == (2, 2)


def test_a_candidate_that_hangs_until_its_clients_give_up_is_rolled_back(tmp_path, models):
    policy = POLICY | {"stages": [{"canary": {"percent": 50}}]}
    usual = models[1].answer
    models[1].answer = lambda request: (
        time.sleep(5 * (request.json["user"] % 5 == 0)) or usual(request)
    )
    with Standalone(tmp_path, policy, rollout(models)) as run:
        eventually(lambda: run.status()["stage"]["percent"])

        def ask(user):
            with contextlib.suppress(httpx.TimeoutException):
                patience = 30 if user % 5 else 0.5
                headers = {"x-user-id": str(user)}
                run.client.post(run.router, json={"user": user}, headers=headers, timeout=patience)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ask, range(800)))
        status = run.until(timeout=20, phase="RolledBack", reason="GuardrailBreached")
        assert "clients gave up" in status["message"]


def test_a_rollback_outlives_a_restart(tmp_path, models):
    with Standalone(tmp_path, POLICY, rollout(models)) as run:
        await_split(run)
        run.client.post(f"{run.api}/commands", json={"rollback": {}}).raise_for_status()
        run.process.kill()
        run.start()
        assert set(backends(run, range(40))) == {"v1"}
        run.until(phase="RolledBack", run=1)
        reasons = [entry["reason"] for entry in run.client.get(f"{run.api}/history").json()]
        assert reasons.count("ManualRollback") == 1


class TestAdminAddress:
    @pytest.fixture(scope="class")
    @staticmethod
    def run(tmp_path_factory):
        with ModelServer() as one, ModelServer() as two:
            policy = POLICY | LONG_STAGE | {"guardrails": [BOUGHT]}
            with Standalone(tmp_path_factory.mktemp("run"), policy, rollout((one, two))) as run:
                yield run

    @pytest.mark.parametrize(
        "body",
        [
            b'{"unit": 1, "event": "bought"}\n{"unit": "2", "event": "bought", "value": true}\n',
            b'\xef\xbb\xbf{"unit": 1, "event": "a"}\r\n\r\n{"unit": 2, "event": "a", "value": "3"}',
            b'[\n {"unit": 1, "event": "a", "time": "2026-01-01T00:00:00Z"},\n'
            b' {"unit": 2, "event": "a", "time": 1767225600000}\n]',
        ],
        ids=["lines", "windows", "indented-array"],
    )
    def test_outcomes_are_taken_as_people_send_them(self, run, body):
        assert run.client.post(f"{run.api}/outcomes", content=body).json()["stored"] == 2

    @pytest.mark.parametrize(
        ("bad", "expected"),
        [
            ('{"unit": 1, "event": "a", "vaule": 0}', "vaule"),
            ('{"unit": 1}', "event"),
            ('{"event": "a"}', "Outcome 2: unit"),
            ('{"unit": 1, "event": "a", "value": "NaN"}', "Outcome 2: value"),
            ('{"unit": 1, "event": "a", "value": null}', "value"),
            ('{"unit": 1, "event": "a", "time": "2026-01-01 10:00"}', "no time zone"),
            ('{"unit": 1, "event": "a", "time": "2999-01-01T00:00:00Z"}', "in the future"),
            ('{"unit": 1, "ev', "JSON"),
        ],
    )
    def test_one_bad_outcome_is_named_and_nothing_is_stored(self, run, bad, expected):
        good = {"unit": 1, "event": "a", "id": bad}
        answer = run.client.post(f"{run.api}/outcomes", content=f"{json.dumps(good)}\n{bad}")
        assert (answer.status_code, expected in answer.json()["detail"]) == (400, True)
        assert run.report(good) == {"stored": 1, "duplicate": 0, "unknownEvents": {"a": 1}}

    def test_a_body_past_the_limit_is_refused(self, run):
        chunks = (b" " * 2**20 for _ in range(33))
        assert run.client.post(f"{run.api}/outcomes", content=chunks).status_code == 413

    @pytest.mark.parametrize(
        "headers",
        [
            {"origin": "https://elsewhere.example"},
            {"origin": "null"},
            {"sec-fetch-site": "same-site"},
            {"host": "rebound.example", "origin": "http://rebound.example"},
        ],
    )
    def test_another_site_cannot_command(self, run, headers):
        answer = run.client.post(f"{run.api}/commands", json={"rollback": {}}, headers=headers)
        assert answer.status_code == 403
        assert run.status()["phase"] != "RolledBack"

    def test_a_mistyped_command_is_refused(self, run):
        answer = run.client.post(f"{run.api}/commands", json={"rolback": {}})
        assert (answer.status_code, "rollback" in answer.text) == (400, True)

    def test_an_unknown_rollout_is_named(self, run):
        result = rampgate("status", "other", "--server", run.admin)
        assert (result.returncode, "no rollout other" in result.stderr) == (2, True)

    def test_no_unit_id_reaches_the_database(self, run):
        run.ask("user-with-a-private-name")
        run.report({"unit": "user-with-a-private-name", "event": "bought"})
        files = list(run.folder.glob("rampgate.db*"))
        assert files
        assert not any(b"a-private-name" in file.read_bytes() for file in files)

    def test_the_api_describes_itself(self, run):
        paths = run.client.get(f"{run.admin}/openapi.json").json()["paths"]
        assert "/v1/rollouts/{namespace}/{name}/outcomes" in paths


def test_with_a_token_nothing_answers_without_it(tmp_path, models):
    with Standalone(tmp_path, POLICY, rollout(models), env={"RAMPGATE_TOKEN": "sesame"}) as run:
        await_split(run)
        eventually(lambda: run.metric("errors")["candidate"]["units"])
        assert httpx.get(run.api).status_code == 401
        assert httpx.post(f"{run.api}/outcomes", json={"unit": 1, "event": "a"}).status_code == 401
        assert run.cli("status").returncode == 0
        assert "sesame" not in run.process.output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--admin", "0.0.0.0:0"], "set RAMPGATE_TOKEN"),
        (["--listen", "nonsense"], "is no address"),
        (["--database", "mysql://db"], "sqlite"),
    ],
)
def test_run_refuses_to_start_wrongly(tmp_path, models, arguments, expected):
    (file := tmp_path / "rollout.yaml").write_text(resources(POLICY, rollout(models)))
    result = rampgate("run", "-f", file, *arguments, cwd=tmp_path)
    assert (result.returncode, expected in result.stderr) == (2, True), result.stderr


def test_a_server_that_is_down_is_named():
    result = rampgate("rollback", "bot", "--server", f"http://127.0.0.1:{free_port()}")
    assert (result.returncode, "no answer from 127.0.0.1" in result.stderr) == (2, True)


def test_validate_refuses_a_plan_that_its_users_could_never_pass(tmp_path, models):
    file = tmp_path / "rollout.yaml"
    file.write_text(resources(POLICY, rollout(models)))
    assert rampgate("validate", "-f", file).returncode == 0
    file.write_text(resources(POLICY | {"expectedUnits": 250}, rollout(models)))
    result = rampgate("validate", "-f", file)
    assert (result.returncode, "guardrails[0]" in result.stderr) == (2, True), result.stderr
