"""The bake through `rampgate run`: a version that was promoted on evidence begins to fail."""

import itertools

import pytest

from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually
from tests.support.standalone import Standalone

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "10pp"}],
    "stages": [{"canary": {"percent": 50}}],
    "interval": "200ms",
}

_users = itertools.count()


@pytest.fixture
def failing():
    """The names of the models that answer 500."""
    return set()


@pytest.fixture
def run(tmp_path, failing):
    def model(name):
        return ModelServer(lambda _: Reply({"prediction": 1}, 500 if name in failing else 200))

    with model("v1") as one, model("v2") as two:
        rollout = {"stable": {"name": "v1", "url": one.url}}
        rollout["candidate"] = {"name": "v2", "url": two.url}
        with Standalone(tmp_path, POLICY, rollout) as running:
            serve_until(running, lambda: running.status()["phase"] == "Promoted")
            eventually(lambda: backends(running) == {"v2"})
            yield running


def backends(run):
    return {run.ask(next(_users)).headers["x-rampgate-backend"] for _ in range(20)}


def serve_until(run, condition):
    eventually(lambda: backends(run) and condition(), timeout=60, interval=0.01)


def history(run):
    return run.client.get(f"{run.api}/history").json()


def reasons(run):
    return [entry["reason"] for entry in history(run)]


def kill_and_start(run):
    run.process.popen.kill()
    run.process.popen.wait()
    run.start()


def test_a_version_that_fails_once_it_has_all_traffic_is_rolled_back(run, failing):
    failing.add("v2")
    serve_until(run, lambda: run.status()["phase"] == "RolledBack")
    status = run.status()
    assert (status["reason"], status["serving"], status["run"]) == ("GuardrailBreached", "v1", 1)
    assert backends(run) == {"v1"}
    eventually(lambda: reasons(run)[-2:] == ["BakeBreached", "GuardrailBreached"])
    assert {entry["run"] for entry in history(run)} == {1}


def test_an_outage_of_both_versions_rejects_neither(run, failing):
    failing.update({"v1", "v2"})
    serve_until(run, lambda: "SharedOutage" in reasons(run))
    failing.clear()
    eventually(lambda: backends(run) == {"v2"})
    status = run.status()
    assert (status["phase"], status["serving"]) == ("Promoted", "v2")
    assert "RolledBack" not in {entry["phase"] for entry in history(run)}


@pytest.mark.slow
def test_a_bake_and_its_rollback_outlive_kill_9(run, failing):
    kill_and_start(run)
    assert (run.status()["phase"], backends(run)) == ("Promoted", {"v2"})
    failing.add("v2")
    serve_until(run, lambda: run.status()["phase"] == "RolledBack")
    kill_and_start(run)
    assert (run.status()["phase"], backends(run)) == ("RolledBack", {"v1"})
    assert "EvidenceLost" not in reasons(run)
