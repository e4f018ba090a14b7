"""`rampgate run`, whose router divides the traffic while the models' own counters judge it."""

import contextlib
import time

import pytest
import yaml

from tests.support.datadog import KEYS, DatadogStandIn
from tests.support.models import ModelServer
from tests.support.processes import eventually
from tests.support.prometheus import Exporter, Prometheus
from tests.support.standalone import Standalone

POLICY = {
    "unit": {"request": {}},
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "10pp"},
        {
            "name": "fallbacks",
            "prometheus": {
                "events": 'fallbacks_total{model="{{name}}"}',
                "total": 'answers_total{model="{{name}}"}',
            },
            "better": "lower",
            "margin": "10pp",
        },
    ],
    "stages": [{"canary": {"percent": 50}}],
    "interval": "250ms",
}


def model(exporter, name, fallbacks):
    answers, fell_back = (f'{what}_total{{model="{name}"}}' for what in ("answers", "fallbacks"))
    exporter.add({answers: 0, fell_back: 0})
    return ModelServer(lambda request: exporter.add({answers: 1, fell_back: fallbacks}) or {})


@pytest.mark.slow
def test_counters_judge_runs_of_a_router_across_a_restart(tmp_path):
    with contextlib.ExitStack() as stack:
        exporter = stack.enter_context(Exporter())
        backends = {
            name: {"name": name, "url": stack.enter_context(model(exporter, name, bad)).url}
            for name, bad in {"v1": 0, "v2": 1, "v3": 0}.items()
        }
        prometheus = stack.enter_context(Prometheus(tmp_path, exporter.url))
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"prometheus": {"default": prometheus.settings()}}))
        rollout = {"stable": backends["v1"], "candidate": backends["v2"]}
        run = stack.enter_context(Standalone(tmp_path, POLICY, rollout, "--config", config))

        def ask_until(phase):
            eventually(lambda: run.ask(1) and run.status()["phase"] == phase, 120, interval=0.005)

        ask_until("RolledBack")
        assert "fallbacks rose from 0" in run.status()["message"]

        def counted():
            metric = run.metric("fallbacks")
            return metric["control"]["units"] + metric["candidate"]["units"]

        run.edit(candidate=backends["v3"])
        eventually(lambda: run.status()["run"] == 2 and run.status()["stage"]["percent"] == 50)
        exporter.scraped()
        for _ in range(40):
            run.ask(1)
        eventually(lambda: counted() == 40)
        run.process.stop()
        run.start()
        for _ in range(20):
            run.ask(1)
        eventually(lambda: counted() == 60)
        ask_until("Promoted")


@pytest.mark.slow
def test_datadog_rolls_back_a_bad_candidate_and_promotes_a_good_one(tmp_path):
    source = {
        "events": "sum:fallbacks{model:{{name}}}.as_count()",
        "total": "sum:answers{model:{{name}}}.as_count()",
    }
    fallbacks = {"name": "fallbacks", "datadog": source, "better": "lower", "margin": "10pp"}
    policy = POLICY | {"guardrails": [POLICY["guardrails"][0], fallbacks]}

    def backend(name, falls_back):
        def answer(request):
            datadog.submit("answers", 1, model=name.lower())
            if falls_back:
                datadog.submit("fallbacks", 1, model=name.lower())
            return {}

        return {"name": name, "url": stack.enter_context(ModelServer(answer)).url}

    with contextlib.ExitStack() as stack:
        datadog = stack.enter_context(DatadogStandIn())
        datadog.submit("answers", 1, time.time() - 30, model="v1")
        datadog.submit("fallbacks", 0, time.time() - 30, model="v1")
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"datadog": {"default": datadog.settings(delay="1s")}}))
        rollout = {"stable": backend("V1", False), "candidate": backend("V2", True)}
        env = KEYS | {"RAMPGATE_LOG_LEVEL": "debug"}
        run = Standalone(tmp_path, policy, rollout, "--config", config, env=env)
        stack.enter_context(run)

        def ask_until(phase):
            eventually(lambda: run.ask(1) and run.status()["phase"] == phase, 120, interval=0.02)

        ask_until("RolledBack")
        assert "fallbacks rose from 0" in run.status()["message"]
        run.edit(candidate=backend("V3", False))
        ask_until("Promoted")
        assert run.status()["serving"] == "V3"
        assert run.metric("fallbacks")["candidate"]["units"] > 0
        assert run.client.get(f"{run.admin}/rollouts/default/bot").is_success
        kept = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        for text in (*kept, run.process.output.encode(), str(run.status()).encode()):
            assert not any(key.encode() in text for key in KEYS.values())
