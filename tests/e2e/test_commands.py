"""Commands under `rampgate run`, through the command line and the admin API."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import ModelServer
from tests.support.processes import eventually
from tests.support.standalone import Standalone

POLICY = {
    "unit": {"header": "x-user-id"},
    "stages": [{"canary": {"percent": 50, "duration": "1h"}}],
    "interval": "200ms",
}


@pytest.fixture
def run(tmp_path):
    with ModelServer() as v1, ModelServer() as v2:
        rollout = {
            "stable": {"name": "v1", "url": v1.url},
            "candidate": {"name": "v2", "url": v2.url},
        }
        with Standalone(tmp_path, POLICY, rollout) as running:
            running.until(run=1)
            yield running


def post(run, **commands):
    return run.client.post(f"{run.api}/commands", json=commands)


def test_senders_at_once_each_learn_their_own_result(run):
    def veto(number):
        return post(run, veto={"id": str(number), "run": 1 + number % 2})

    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(veto, [*range(10), *range(10)]))
    assert [answer.status_code for answer in answers] == [202, 409] * 10
    told = [(each["id"], each["outcome"]) for a in answers for each in a.json()["results"]]
    assert told == [(str(n), "refused" if n % 2 else "applied") for n in range(10)] * 2
    assert len(run.status()["results"]) == 10

    released = post(run, approve={"run": 1})
    assert (released.status_code, released.json()["accepted"]) == (202, ["approve"])
    assert released.json()["results"][0]["outcome"] == "refused"


def test_the_exit_status_is_the_commands_own_result(run):
    for arguments in (("--to", "nonsense"), ("--run", "7")):
        refused = run.cli("rollback", *arguments)
        assert (refused.returncode, refused.stdout) == (1, ""), refused.stderr
    assert run.status()["phase"] != "RolledBack"
    for outcome in ("applied", "unchanged"):
        done = run.cli("rollback", "-o", "json")
        assert (done.returncode, json.loads(done.stdout)["result"]["outcome"]) == (0, outcome)
    assert run.cli("pause").returncode == 1


def test_a_candidate_that_comes_straight_back_keeps_its_users_and_its_evidence(run):
    def arms(users):
        return [run.ask(user).headers["x-rampgate-backend"] for user in users]

    def units():
        metric = run.metric("errors")
        return metric["control"]["units"] + metric["candidate"]["units"]

    before, candidate = arms(range(40)), run.rollout["candidate"]
    eventually(lambda: units() == 40)
    run.edit(candidate=None)
    run.until(reason="CandidateRemoved")
    run.edit(candidate=candidate)
    run.until(run=1, phase="Progressing")
    eventually(lambda: arms(range(40)) == before)
    arms(range(40, 60))
    eventually(lambda: units() == 60)
    assert run.status()["reason"] in ("StageRunning", "AwaitingEvidence")
