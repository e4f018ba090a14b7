"""How a backend is reached, and what it is told."""

import gzip
import json
import socket
import ssl
import threading
import time

import pytest
import trustme

from rampgate.router import endpoints, limits
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually, free_port
from tests.support.router import SHADOW, version
from tests.support.sockets import chunk, post, response

CHUNKED = "POST / HTTP/1.1\r\nHost: r\r\nx-user-id: {}\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("body", [b"{}", b"x" * 3_000_000], ids=["small", "large"])
def test_stable_answers_for_a_candidate_that_cannot_be_connected_to(router, body):
    router.route(candidate={"url": f"http://127.0.0.1:{free_port()}"})
    got = router.post(router.unit(CANDIDATE), body)
    assert (got.json, got.headers["x-rampgate-backend"]) == ({"model": "stable"}, "v1")
    assert [request.body for request in router.stable.requests] == [body]
    evidence = router.evidence()
    assert (evidence.values(CANDIDATE, 0), evidence.values(CANDIDATE, 1)) == ((1, 1), (0, 0))
    assert evidence.values(CONTROL) == (0, 0)
    assert not evidence.requests_by_arm()


@pytest.mark.parametrize("ending", ["close", "reset"])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_request_that_may_have_been_received_is_never_sent_again(router, pooled, ending):
    unit = router.unit(CANDIDATE)
    if pooled:
        router.post(unit)
    router.candidate.respond = lambda peer, request: getattr(peer, ending)()
    assert router.post(unit).status == 502
    assert (len(router.candidate.requests), len(router.stable.requests)) == (1 + pooled, 0)


@pytest.fixture
def authority(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    endpoints.tls_context.cache_clear()
    yield authority
    endpoints.tls_context.cache_clear()


def tls_server(router, authority, name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    server = router.server(lambda peer, request: response(request.body), tls=context)
    server.url = f"https://localhost:{server.port}"
    return server


@pytest.mark.parametrize("secure", [False, True])
def test_a_pooled_connection_that_the_backend_has_just_closed_fails_nothing(
    router, authority, secure
):
    backend = tls_server(router, authority, "localhost") if secure else router.stable
    router.route(stable={"url": backend.url})
    client = router.connect()
    client.ask(post(None, b"1"))

    def while_the_router_is_busy():
        client.send(post(None, b"2"))
        backend.peers[0].close()
        time.sleep(0.05)

    router.call(while_the_router_is_busy)
    assert client.read().status == 200
    assert [request.body for request in backend.requests] == [b"1", b"2"]


def test_a_request_that_a_tls_backend_read_before_it_closed_is_not_sent_again(router, authority):
    backend = tls_server(router, authority, "localhost")
    router.route(stable={"url": backend.url})
    router.post(None)
    backend.respond = lambda peer, request: peer.close()
    assert (router.post(None).status, len(backend.requests)) == (502, 2)


def test_a_backend_that_closes_after_each_response_without_saying_so_fails_nothing(router):
    closed = threading.Semaphore(0)

    def once(peer, request):
        peer.send(response())
        peer.close()
        closed.release()

    router.stable.respond = once
    client = router.connect()
    for _ in range(100):
        assert client.ask(post(None)).status == 200
        closed.acquire()
    assert len(router.stable.requests) == 100


def test_a_tls_backend_is_verified_and_its_connection_reused(router, authority):
    good, impostor = (
        tls_server(router, authority, "localhost"),
        tls_server(router, authority, "other"),
    )
    router.route(stable={"url": good.url})
    bodies = [b"small", b"x" * 5_000_000]
    assert [router.post(None, body).body for body in bodies] == bodies
    assert len(good.peers) == 1
    router.route(stable={"url": impostor.url})
    assert "CERTIFICATE_VERIFY_FAILED" in router.post(None).json["error"]["message"]
    assert not impostor.requests


@pytest.fixture
def names(monkeypatch):
    """Host names that resolve as the test says."""
    names, real = {}, socket.getaddrinfo

    def resolve(host, port, *arguments, **options):
        if not host.endswith(".test"):
            return real(host, port, *arguments, **options)
        if not (addresses := names[host]()):
            raise socket.gaierror
        return [found for a in addresses for found in real(a, port, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


def test_a_busy_pool_follows_a_change_of_address(router, names, limit):
    limit(BACKEND_AGE=0.2, DNS_AGE=0.1)
    moved = router.server(address=("127.0.0.2", router.stable.port))
    names["model.test"] = lambda: ["127.0.0.1"]
    router.route(stable={"url": f"http://model.test:{router.stable.port}"})
    assert router.post(None).json == {"model": "stable"}
    names["model.test"] = lambda: ["127.0.0.3", "127.0.0.2"]
    while not moved.requests:
        assert router.post(None).status == 200


def test_the_last_address_outlives_an_outage_of_dns(router, names, limit):
    limit(BACKEND_AGE=0, DNS_AGE=0)
    names["model.test"] = lambda: ["127.0.0.1"]
    router.route(stable={"url": f"http://model.test:{router.stable.port}"})
    router.post(None)
    names["model.test"] = list
    assert [router.post(None).status for _ in range(5)] == [200] * 5


def test_a_shadow_whose_name_hangs_does_not_hold_up_stables_lookups(router, names, limit):
    limit(BACKEND_AGE=0, DNS_AGE=0)
    over = threading.Event()
    names["hung.test"], names["model.test"] = lambda: over.wait(60) and [], lambda: ["127.0.0.1"]
    router.route(
        SHADOW, {"url": f"http://model.test:{router.stable.port}"}, {"url": "http://hung.test"}
    )
    assert [router.post().status for _ in range(50)] == [200] * 50
    over.set()


def test_a_silent_backend_is_a_504_and_an_error(router):
    router.route(candidate={"timeout": "200ms"})
    gone = router.candidate.hang()
    got = router.post(router.unit(CANDIDATE))
    assert (got.status, got.headers["x-rampgate-backend"]) == (504, "v2")
    eventually(lambda: gone)
    assert router.evidence().values(CANDIDATE) == (1, 1)


@pytest.mark.parametrize(
    ("base", "path", "asked", "sent"),
    [
        ("/base", None, "/a?b", "/base/a?b"),
        ("/base", "/more/", "/a", "/base/more/a"),
        ("", {"/v1/models/a": "/v1/models/b"}, "/v1/models/a:predict", "/v1/models/b:predict"),
        ("", {"/v1/models/a": "/v1/models/b"}, "/v1/models/ab", "/v1/models/ab"),
        ("", {"/a": "/x", "/a/b": "/y"}, "/a/b/c?q=/a", "/y/c?q=/a"),
        ("", {"/api": "/"}, "/api/predict", "/predict"),
        ("", {"/api": "/"}, "/api", "/"),
        ("", {"/": "/v2"}, "/predict", "/v2/predict"),
    ],
)
def test_paths_are_rewritten_by_prefix(router, base, path, asked, sent):
    router.route(stable={"url": router.stable.url + base, "path": path})
    router.post(None, path=asked)
    assert router.stable.requests[0].head.target == sent.encode()


def test_a_backends_headers_replace_the_clients_and_a_secret_may_rotate(
    router, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEAM", "search")
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "api").write_text("one\n")
    secret = {"secret": {"name": "keys", "key": "api"}, "prefix": "Bearer "}
    headers = {"Authorization": secret, "x-team": {"env": "TEAM"}, "Host": "model.example"}
    router.route(stable={"headers": headers})

    def seen():
        router.post(None, extra="authorization: mine\r\nX-Team: mine\r\n")
        request = router.stable.requests[-1]
        assert b"mine" not in [value for _, value in request.head.headers]
        return [request.headers[name] for name in ("authorization", "x-team", "host")]

    assert seen() == ["Bearer one", "search", "model.example"]
    (tmp_path / "keys" / "api").write_text("two")
    eventually(lambda: seen()[0] == "Bearer two")


@pytest.mark.parametrize("value", ["", "a\r\nx-injected: 1"])
def test_a_candidates_unreadable_header_is_a_problem_and_not_its_error(router, monkeypatch, value):
    monkeypatch.setenv("KEY", value)
    router.route(candidate={"headers": {"x-api-key": {"env": "KEY"}}})
    assert router.post(router.unit(CANDIDATE)).json == {"model": "stable"}
    evidence = router.evidence()
    assert "header x-api-key of v2 cannot be read: variable KEY" in evidence.batches[-1].problems[0]
    assert (evidence.total("lost"), evidence.enrolled()) == (1, set())


def test_a_router_that_cannot_read_stables_header_is_unready(router):
    router.route(stable={"headers": {"x-api-key": {"secret": {"name": "absent", "key": "k"}}}})
    assert router.post(None).status == 503
    assert not router.call(router.worker.stats).ready


@pytest.mark.parametrize("trusted", [True, False])
def test_credentials_go_only_to_a_trusted_backend(router, trusted):
    router.route(SHADOW, candidate={"trusted": trusted})
    head = CHUNKED.format("u").replace("/ ", "/?a=1&api%5Fkey=SECRET&access_token=SECRET ")[:-2]
    head += "Authorization: SECRET\r\nCookie: SECRET\r\nX-Api-Key: SECRET\r\nAccept: */*\r\n\r\n"
    router.connect().ask(head.encode() + chunk(b"{}") + b"0\r\nX-Auth-Token: SECRET\r\n\r\n")
    mirrored = eventually(lambda: router.candidate.requests)[0]
    assert repr(router.stable.requests[0]).count("SECRET") == 6
    assert repr(mirrored).count("SECRET") == (6 if trusted else 0)
    assert (mirrored.head.target[:5], mirrored.headers["accept"]) == (b"/?a=1", "*/*")


def test_each_arm_gets_its_own_body_from_a_chunked_or_compressed_request(router):
    router.route(SHADOW, {"body": {"model": "a"}}, {"body": {"model": "b", "n": None}})
    head = CHUNKED.format("u")[:-2] + "Content-Encoding: gzip\r\nExpect: 100-continue\r\n\r\n"
    client = router.connect()
    client.send(head.encode())
    assert client.socket.recv(99).startswith(b"HTTP/1.1 100")
    client.ask(chunk(gzip.compress(b'{"model": "x", "n": 1}')) + chunk(b""))
    assert router.stable.requests[0].json == {"model": "a", "n": 1}
    mirrored = eventually(lambda: router.candidate.requests)[0]
    assert mirrored.json == {"model": "b"}
    assert "content-encoding" not in mirrored.headers


@pytest.mark.parametrize(("size", "status"), [(limits.BODY, 200), (limits.BODY * 2, 413)])
def test_a_body_that_is_rewritten_may_reach_its_limit(router, size, status):
    router.route(stable={"body": {"model": "a"}})
    body = json.dumps({"x": "x" * (size - 9)}).encode()
    assert router.post(None, body).status == status
    assert [request.json["model"] for request in router.stable.requests] == ["a"] * (status == 200)


def test_bodies_that_wait_to_be_rewritten_share_a_budget(router, limit):
    limit(UPLOADS=2**20)
    router.route(stable={"body": {"model": "a"}})
    assert router.post(None, b" " * 3_000_000).status == 503
    body = b" " * 900_000 + b"{}"
    assert [router.post(None, body).status for _ in "12"] == [200, 200]
    router.stable.hang()
    router.connect().send(post(None, body))
    eventually(lambda: len(router.stable.requests) == 3)
    assert router.post(None, body).status == 503


def test_unmatched_requests_go_unpatched_to_the_passthrough_and_are_not_evidence(router):
    other = router.server()
    passthrough = version("rest", other.url, body={"model": "x"})
    router.route(SHADOW, protocol="openai", state={"passthrough": passthrough})
    assert router.post(path="/v1/files").headers["x-rampgate-backend"] == "rest"
    assert other.requests[0].body == b"{}"
    assert (router.evidence().total("matched"), router.candidate.requests) == (0, [])


def test_a_backend_that_leads_back_to_the_router_is_refused(router):
    router.route(stable={"url": router.url})
    got = router.post(None)
    assert got.status == 508
    assert "leads back to the router" in got.json["error"]["message"]


def test_another_rollouts_mark_is_passed_on_so_that_longer_loops_are_seen(router):
    router.post(None, extra="x-rampgate-via: 0123456789ab\r\n")
    marks = [v for name, v in router.stable.requests[0].head.headers if name == b"x-rampgate-via"]
    assert len(marks) == 2
    assert b"0123456789ab" in marks
