"""`rampgate run` when its models die."""

from tests.notify.test_delivery import reasons, standalone
from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually


def ready(status):
    return next(each["status"] for each in status["conditions"] if each["type"] == "Ready")


def test_clients_that_fail_are_reported_and_a_dead_model_is_no_rollback_target(tmp_path):
    with ModelServer() as v1, ModelServer() as v2, ModelServer() as receiver:
        rollout = {"stable": {"name": "v1", "url": v1.url}}
        with standalone(tmp_path, rollout, receiver.url) as run:
            good, v1.answer = v1.answer, lambda request: Reply({}, 500)
            eventually(lambda: run.ask(1) and reasons(receiver.received) == ["ClientsFailing"])
            status = run.status()
            assert (ready(status), status["reason"]) == ("False", "ClientsFailing")
            v1.answer = good
            eventually(lambda: run.ask(1) and reasons(receiver.received)[1:] == ["Recovered"])
            assert ready(run.status()) == "True"

            run.edit(stable={"name": "v2", "url": v2.url})
            run.until(serving="v2")
            v1.__exit__()
            eventually(lambda: not run.status()["rollbackTarget"]["canServe"])
            refused = run.cli("rollback", "--to", "v1")
            assert refused.returncode == 1 and "no router can connect" in refused.stderr
            assert run.ask(1).headers["x-rampgate-backend"] == "v2"
