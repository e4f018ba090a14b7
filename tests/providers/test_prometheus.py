"""Servers that are not a plain Prometheus: behind TLS and a token, slow, or something else."""

import asyncio
import ssl
import threading
import time

import pytest
import trustme

from rampgate.control.extension import ExtensionContext
from rampgate.evidence.look_context import Evidence
from rampgate.providers.base import LARGEST_REPLY, CounterQueries, QueryFailed
from rampgate.providers.poller import ProviderPoller
from rampgate.providers.prometheus import Prometheus
from rampgate.spec.config import Config, PrometheusConfig
from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.support.models import ModelServer, Reply
from tests.support.provider_runs import run_of, threshold

ONE = {"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}


async def value(**settings):
    client = Prometheus("main", PrometheusConfig.model_validate(settings), time.time)
    try:
        return await client.value("1", "shop")
    finally:
        await client.close()


async def test_the_token_the_authority_and_the_tenant_are_used(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "token").write_text("s3cret\r\n")
    server = ModelServer(lambda request: ONE)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    settings = {
        "url": server.url.replace("http", "https") + "/prometheus/",
        "token": {"file": str(tmp_path / "token")},
        "tenant": "team-{{namespace}}",
    }
    with server:
        with pytest.raises(QueryFailed, match="CERTIFICATE_VERIFY_FAILED"):
            await value(**settings)
        assert await value(**settings, ca=str(tmp_path / "ca.pem")) == 1
    (request,) = server.received
    assert request.path == "/prometheus/api/v1/query"
    assert request.headers["authorization"] == "Bearer s3cret"
    assert request.headers["x-scope-orgid"] == "team-shop"


async def test_a_note_among_the_warnings_is_no_fault_and_hides_none():
    note = "PromQL info: metric might not be a counter, name does not end in _total: up (1:6)"
    warnings = [note, "3 more info annotations omitted"]
    with ModelServer(lambda request: ONE | {"warnings": warnings, "infos": [note]}) as server:
        assert await value(url=server.url) == 1
        warnings.append("receive series from Addr: store-1: connection refused")
        with pytest.raises(QueryFailed, match=r"doubts its own answer \(receive series"):
            await value(url=server.url)


@pytest.mark.parametrize("token", ["", "s3cret\nmore"])
async def test_a_token_that_cannot_be_sent_is_not_shown(monkeypatch, token):
    monkeypatch.setenv("TOKEN", token)
    with ModelServer() as server, pytest.raises(QueryFailed, match=r"no usable token in TOKEN$"):
        await value(url=server.url, token={"env": "TOKEN"})


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(b"who?", 401), "answered 401 Unauthorized"),
        (Reply(b"", 302, headers={"location": "/login"}), "answered 302"),
        (Reply(b"<html>"), "not a query's result"),
        (Reply([]), "not a query's result"),
        (Reply(ONE | {"warnings": ["a store is down"]}), "a store is down"),
        (Reply(b" " * (LARGEST_REPLY + 1)), "over 16 MiB"),
    ],
)
async def test_any_other_answer_is_an_error_with_its_cause(reply, words):
    with ModelServer(lambda request: reply) as server, pytest.raises(QueryFailed, match=words):
        await value(url=server.url)


async def test_a_scrape_that_arrives_between_two_queries_is_in_both_counters_or_neither():
    def answer(request):
        samples = [[1, "10"], [2, "20"]][: 1 + (len(server.received) > 2)]
        series = {"metric": {"query": request.body.decode()}, "values": samples}
        return {"status": "success", "data": {"resultType": "matrix", "result": [series]}}

    with ModelServer(answer) as server:
        client = Prometheus("main", PrometheusConfig(url=server.url), time.time)
        control = await client.read_arm(CounterQueries("shop", ["a", "b"], ["c", "d"]), 0, 0, 2)
        await client.close()
    assert control.events[0].samples == control.total[0].samples == [(1, 10), (2, 20)]


async def test_a_look_does_not_wait_for_a_server_that_hangs(tmp_path):
    key, run, free = Key("shop", "bot"), run_of(threshold("1"), time.time()), threading.Event()
    with ModelServer(lambda request: free.wait(60) and ONE) as server:
        config = Config(prometheus={"default": {"url": server.url, "timeout": "2s"}})
        poller = ProviderPoller(config, Store(f"sqlite:///{tmp_path}/db"))
        woken = asyncio.Event()
        context = ExtensionContext(lambda: {key: run}, lambda key: woken.set())
        work = asyncio.create_task(poller.work(context))
        while not (server.received or woken.is_set()):
            await asyncio.sleep(0.01)
        gathering = poller.gather(key, run, Evidence(), time.time())
        with pytest.raises(StopIteration):  # It ends without once yielding to the event loop.
            gathering.send(None)
        await woken.wait()
        evidence = await poller.gather(key, run, Evidence(), time.time())
        free.set()
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
    assert evidence.query_results["load"].error == "Prometheus default gave no answer in 2 s"
