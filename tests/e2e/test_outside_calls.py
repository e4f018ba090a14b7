"""Calls to configured addresses: their queries, their certificates and the egress proxy."""

import json
import ssl
import time
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme

from rampgate.providers.datadog import Datadog
from rampgate.providers.prometheus import Prometheus
from rampgate.spec.config import DatadogConfig, PrometheusConfig
from tests.notify.test_delivery import POLICY
from tests.providers.test_datadog import LOAD
from tests.providers.test_prometheus import ONE
from tests.support.models import ModelServer
from tests.support.processes import eventually, rampgate
from tests.support.proxies import ForwardProxy
from tests.support.standalone import Standalone

QUERY = "?api-version=2024-10-21&sp=%2Frun%2F"
CLUSTERS_OWN = "10.0.0.0/8,fd00::/8,.svc"


def outside(server, scheme="http"):
    return f"{scheme}://far.test:{server.server_port}"


@pytest.fixture(params=["http", "socks5"])
def proxy(request, monkeypatch):
    with ForwardProxy(request.param) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("NO_PROXY", CLUSTERS_OWN)
        yield proxy


async def test_providers_keep_their_query_and_go_through_the_proxy(proxy, monkeypatch):
    monkeypatch.setenv("KEY", "key")
    keys = {"api_key": {"env": "KEY"}, "application_key": {"env": "KEY"}}
    with ModelServer(lambda request: ONE) as one, ModelServer(lambda _: {"status": "ok"}) as two:
        prometheus = Prometheus("p", PrometheusConfig(url=f"{outside(one)}/p/{QUERY}"), time.time)
        datadog = Datadog("d", DatadogConfig(url=outside(two) + QUERY, **keys), time.time)
        assert await prometheus.value("1", "shop") == 1
        assert await datadog.value(LOAD.replace("{{service}}", "bot"), "shop", 0) is None
        await prometheus.close()
        await datadog.close()
    assert one.received[0].path == f"/p/api/v1/query{QUERY}"
    asked = urlsplit(two.received[0].path)
    assert asked.path == "/api/v1/query"
    assert parse_qs(asked.query).keys() == {"api-version", "sp", "query", "from", "to"}


def test_a_webhook_is_called_as_it_is_written_and_loopback_needs_no_proxy(tmp_path):
    with ForwardProxy() as proxy, ModelServer() as hook, ModelServer() as model:
        webhook = {"url": f"{outside(hook)}/hook/{QUERY}", "secret": {"env": "SECRET"}}
        notifier = {"webhook": webhook, "namespaces": ["default"], "default": True}
        (tmp_path / "config.yaml").write_text(json.dumps({"notifiers": {"hook": notifier}}))
        rollout = {
            "stable": {"name": "v1", "url": model.url},
            "candidate": {"name": "v2", "url": f"{model.url}/v2"},
        }
        env = {"HTTP_PROXY": proxy.url, "NO_PROXY": CLUSTERS_OWN, "SECRET": "s"}
        env["RAMPGATE_LOG_LEVEL"] = "debug"
        with Standalone(tmp_path, POLICY, rollout, "--config", "config.yaml", env=env) as run:
            assert eventually(lambda: hook.received)[0].path == f"/hook/{QUERY}"
            assert run.cli("status").returncode == 0
        assert "api-version" not in run.process.output
    assert set(proxy.hosts) == {"far.test"}


@pytest.mark.parametrize("scheme", ["https", "HTTPS"])
def test_the_token_goes_only_to_a_server_whose_certificate_is_trusted(proxy, scheme, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("far.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = ModelServer(lambda request: [])
    server.socket = context.wrap_socket(server.socket, server_side=True)
    command = ("list", "--server", f"{outside(server, scheme)}/admin?team=a")
    token = {"RAMPGATE_TOKEN": "s3cret"}
    with server:
        refused = rampgate(*command, env=token)
        assert refused.returncode == 2 and "CERTIFICATE_VERIFY_FAILED" in refused.stderr
        assert not server.received
        done = rampgate(*command, env=token | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        assert done.returncode == 0, done.stderr
    [request] = server.received
    assert request.path == "/admin/v1/rollouts?team=a"
    assert request.headers["authorization"] == "Bearer s3cret"
