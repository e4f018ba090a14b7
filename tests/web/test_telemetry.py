"""The shipped rules and Grafana dashboard, in a real Prometheus that scrapes a demo."""

import json
import math
import os
import signal
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.models import ModelServer
from tests.support.processes import RAMPGATE, Process, eventually, free_port
from tests.support.programs import program
from tests.support.standalone import Standalone

MONITORING = Path(__file__).parents[2] / "manifests" / "monitoring"
RULES = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"][0]["rules"]
VARIABLES = {"$__rate_interval": "5s", "$namespace": ".+", "$rollout": ".+", "$metric": ".+"}


class Prometheus(Process):
    """It scrapes and evaluates every half second."""

    def __init__(self, folder, targets, rules=MONITORING / "rules.yaml", jobs=()):
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(rules)],
            "scrape_configs": [
                {"job_name": "test", "static_configs": [{"targets": targets}]},
                *jobs,
            ],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(settings))
        address = f"127.0.0.1:{free_port()}"
        self.client = httpx.Client(base_url=f"http://{address}/api/v1", timeout=30)
        super().__init__(
            program("prometheus"),
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
            env={"KUBERNETES_SERVICE_HOST": ""},  # In a pod, it must not discover that cluster.
        )

    def get(self, path, **query):
        return self.client.get(path, params=query).raise_for_status().json()["data"]

    def has_data(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        series = self.get("/query", query=query)["result"]
        return any(math.isfinite(float(each["value"][1])) for each in series)

    def alerts(self):
        return {alert["labels"]["alertname"]: alert for alert in self.get("/alerts")["alerts"]}


def test_every_grafana_query_has_data_during_a_demo(tmp_path):
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    missing = {target["expr"] for panel in panels for target in panel["targets"]}
    admin, router = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        Prometheus(tmp_path, [admin, router]) as prometheus,
        Process(RAMPGATE, "demo", "--keep", "--admin", admin, "--metrics", router) as demo,
    ):

        def all_answered():
            missing.difference_update([query for query in missing if prometheus.has_data(query)])
            assert not missing
            return True

        eventually(all_answered, timeout=120, interval=0.5)
        alert = eventually(lambda: prometheus.alerts()["RampgateRolledBack"], timeout=120)
        assert alert["state"] == "firing"
        assert alert["annotations"]["summary"] == "default/support-bot was rolled back."
        loaded = prometheus.get("/rules")["groups"][0]["rules"]
        assert [(r["name"], r["health"]) for r in loaded] == [(r["alert"], "ok") for r in RULES]
        assert set(prometheus.alerts()) == {"RampgateRolledBack"}
        demo.stop()
        eventually(lambda: "RampgateControllerDown" in prometheus.alerts())


def test_silent_routers_make_the_evidence_stale(tmp_path):
    """The rule is the shipped one, with seconds for its minutes. The routers are stopped."""

    rules = tmp_path / "rules.yaml"
    rules.write_text((MONITORING / "rules.yaml").read_text().replace("> 120", "> 8"))
    policy = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 50, "duration": "1h"}}]}
    with ModelServer() as model:
        backends = {
            "stable": {"name": "v1", "url": model.url},
            "candidate": {"name": "v2", "url": model.url, "headers": {"x-arm": "b"}},
        }
        with (
            Standalone(tmp_path, policy, backends) as run,
            Prometheus(tmp_path, [run.admin[7:]], rules) as prometheus,
        ):
            age = "time() - rampgate_rollout_evidence_timestamp_seconds"
            eventually(
                lambda: prometheus.has_data(f"rampgate_batches_total > 0 and on () {age} < 8")
            )
            os.killpg(run.process.pid, signal.SIGSTOP)
            os.kill(run.process.pid, signal.SIGCONT)
            try:
                alert = eventually(lambda: prometheus.alerts()["RampgateEvidenceStale"])
            finally:
                os.killpg(run.process.pid, signal.SIGCONT)
    assert alert["annotations"]["summary"].startswith("No router of default/bot has reported")


def test_the_manifests_build_and_prometheus_takes_the_scrape_file(tmp_path):
    built = subprocess.run(
        [program("kubectl"), "kustomize", MONITORING], capture_output=True, check=True
    )
    files = {name for item in yaml.safe_load_all(built.stdout) for name in item["data"]}
    assert files == {"rampgate.json", "rules.yaml", "scrape.yaml"}
    jobs = yaml.safe_load((MONITORING / "scrape.yaml").read_text())["scrape_configs"]
    with Prometheus(tmp_path, [], jobs=jobs) as prometheus:
        loaded = yaml.safe_load(eventually(lambda: prometheus.get("/status/config")["yaml"]))
    names = {job["job_name"] for job in loaded["scrape_configs"]}
    assert names == {"test", "rampgate-controller", "rampgate-router"}
