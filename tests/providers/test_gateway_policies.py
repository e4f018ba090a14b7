"""The shipped gateway policies' queries, on a real Prometheus that holds each gateway's series."""

import time
from pathlib import Path

import pytest
import yaml

from rampgate.evidence.look_context import Evidence
from rampgate.providers.poller import ProviderPoller
from rampgate.spec.config import Config
from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.support.prometheus import Exporter, Prometheus
from tests.support.provider_runs import run_of

POLICIES = Path(__file__).parents[2] / "policies"
ROUTE = "httproute-shop-bot-gw-default-public-ep-web-0-a621494c27c089eff189"


def traefik(label):
    def series(service, code):
        labels = f'service="{label(service)}@kubernetesgateway",code="{code}"'
        duration = "traefik_service_request_duration_seconds"
        return [
            f"traefik_service_requests_total{{{labels}}}",
            f"{duration}_count{{{labels}}}",
            f'{duration}_bucket{{{labels},le="1.2"}}',
        ]

    return series


def istio(service, codes):
    """Envoy writes an empty gRPC status for plain HTTP."""
    code, _, grpc = codes.partition("/")
    return [
        'istio_requests_total{reporter="source",destination_service_namespace="shop",'
        f'destination_service_name="{service}",response_code="{code}",'
        f'grpc_response_status="{grpc}"}}'
    ]


HTTP = {"200": 80, "404": 5, "503": 10, "499": 5}
SEEN_BY_TRAEFIK = {"errors": 15, "fast-answers": 80}
CASES = {
    "Traefik before 3.7.6": (
        "traefik", traefik(lambda service: f"shop-{service}-http-80"), HTTP, SEEN_BY_TRAEFIK
    ),
    "Traefik from 3.7.6": (
        "traefik", traefik(lambda service: f"{ROUTE}-svc-shop-{service}-1"), HTTP, SEEN_BY_TRAEFIK
    ),
    "Istio with HTTP alone": (
        "istio", istio, {"200": 85, "503": 10, "0": 5}, {"errors": 15, "grpc-errors": 0}
    ),
    "Istio with gRPC": (
        "istio", istio, {"200/0": 70, "200/3": 10, "200/13": 12, "200/14": 8},
        {"errors": 0, "grpc-errors": 20},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
async def test_each_counter_sees_the_candidates_requests_and_no_others(case, tmp_path):
    gateway, series, answers, expected = CASES[case]
    policy = yaml.safe_load((POLICIES / f"gateway-{gateway}.yaml").read_text())["spec"]
    metrics = [metric for metric in policy["guardrails"] if "total" in metric["prometheus"]]
    store = Store(f"sqlite:///{tmp_path}/rampgate.db")

    def serve(times):
        for service in ("bot-v1", "bot-v2", "bot-v2-1"):
            for code, count in answers.items():
                exporter.add(dict.fromkeys(series(service, code), count * times))
        exporter.scraped()

    with Exporter() as exporter, Prometheus(tmp_path, exporter.url) as prometheus:
        poller = ProviderPoller(
            Config(prometheus={"default": prometheus.settings(delay="0s")}), store
        )
        serve(7)
        runs = {Key("shop", metric["name"]): run_of(metric, time.time()) for metric in metrics}
        exporter.scraped()
        serve(1)
        exporter.scraped(4)
        for key, run in runs.items():
            store.runs.open(key, 1, run)
            await poller.poll(key, run, 0, time.time())
            counts = (await poller.gather(key, run, Evidence(), time.time())).counters[key.name]
            assert counts.problem is None
            assert counts.strata[-1].candidate == (expected[key.name], 100)
        await poller.close()
    store.close()
    assert {key.name for key in runs} == expected.keys()
