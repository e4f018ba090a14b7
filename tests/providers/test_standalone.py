"""`rampgate run`, whose router divides the traffic while the models' own counters judge it."""

import contextlib

import pytest
import yaml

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
