"""A backend's private certificates, and the egress proxy on the way to it."""

import base64
import contextlib
import select
import socket
import ssl

import pytest
import trustme

from rampgate.evidence.batch import PreflightCall
from rampgate.router import origins
from rampgate.spec.state import CANDIDATE
from tests.support.processes import eventually, free_port
from tests.support.sockets import response

TLS = {
    field: {"secret": {"name": "model-tls", "key": key}}
    for field, key in {"ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"}.items()
}


@pytest.fixture
def authority():
    return trustme.CA()


def secure_server(router, authority, name="localhost", clients=None):
    """It answers with the name in the client's certificate, if it asks for one."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    if clients:
        clients.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED

    def respond(peer, request):
        certificate = peer.socket.getpeercert()
        client = certificate["subjectAltName"][0][1] if certificate else None
        return response({"client": client, "size": len(request.body)})

    server = router.server(respond, tls=context)
    server.url = f"https://{name}:{server.port}"
    return server


def write_secret(folder, authority, client):
    secret = folder / "model-tls"
    secret.mkdir(exist_ok=True)
    issued = authority.issue_cert(client)
    issued.cert_chain_pems[0].write_to_path(secret / "tls.crt")
    issued.private_key_pem.write_to_path(secret / "tls.key")
    authority.cert_pem.write_to_path(secret / "ca.crt")
    return secret


def test_a_client_certificate_is_presented_and_may_rotate(router, authority, tmp_path, limit):
    limit(BACKEND_AGE=0)
    secret = write_secret(tmp_path, authority, "first")
    backend = secure_server(router, authority, clients=authority)
    router.route(stable={"url": backend.url, "tls": TLS})
    assert router.post(None).json["client"] == "first"

    authority.issue_cert("half").cert_chain_pems[0].write_to_path(secret / "tls.crt")
    router.call(router.worker._dispatcher.table.refresh)
    assert router.post(None).json["client"] == "first"
    write_secret(tmp_path, authority, "second")
    eventually(lambda: router.post(None).json["client"] == "second")


def test_backends_at_one_address_keep_their_own_certificates(router, authority, tmp_path):
    write_secret(tmp_path, authority, "candidate")
    url = secure_server(router, authority, clients=authority).url
    only_authority = {"ca": authority.cert_pem.bytes().decode()}
    router.route(stable={"url": url, "tls": only_authority}, candidate={"url": url, "tls": TLS})
    assert router.post(router.unit(CANDIDATE)).json["client"] == "candidate"
    assert router.post(None).status == 502


def test_a_private_authority_is_the_only_one_trusted(router, authority, tmp_path, monkeypatch):
    public = trustme.CA()
    public.cert_pem.write_to_path(tmp_path / "system.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    impostor = secure_server(router, public)
    router.route(stable={"url": impostor.url, "tls": {"ca": authority.cert_pem.bytes().decode()}})
    assert "CERTIFICATE_VERIFY_FAILED" in router.post(None).json["error"]["message"]


@pytest.mark.parametrize(
    ("key", "text", "problem"),
    [
        ("tls.key", "", "key tls.key of Secret model-tls is missing"),
        ("tls.key", "nonsense", "cert and key are not a pair"),
        ("ca.crt", "nonsense", "ca holds no certificate"),
        ("ca.crt", "é", "ca holds no certificate"),
    ],
)
def test_unreadable_certificates_are_a_problem_and_no_error_of_the_model(
    router, authority, tmp_path, key, text, problem
):
    (write_secret(tmp_path, authority, "client") / key).write_text(text, "utf-8")
    backend = {"url": secure_server(router, authority).url, "tls": TLS}
    router.route(candidate=backend)
    assert router.post(router.unit(CANDIDATE)).json == {"model": "stable"}
    batches = router.controller
    eventually(lambda: any(problem in each for each in batches.all("problems")))
    assert batches.values(CANDIDATE) == (0, 0)

    router.route(stable=backend)
    assert (router.post(None).status, router.call(router.worker.stats).ready) == (503, False)
    write_secret(tmp_path, authority, "client")
    eventually(lambda: router.post(None).status == 200)


def test_preflight_calls_present_the_certificate(router, authority, tmp_path):
    write_secret(tmp_path, authority, "router")
    backend = secure_server(router, authority, clients=authority)
    router.route(candidate={"url": backend.url, "tls": TLS})
    router.controller.calls = [PreflightCall(run="run-1", id="a", arm=1, path="/", body=b"{}")]
    answers = eventually(lambda: [b.answers for b in router.controller.batches if b.answers])
    assert b'"router"' in answers[0]["a"].body
    assert "x-forwarded-for" not in backend.requests[0].headers


def relay(one, other):
    with other, contextlib.suppress(OSError):
        while True:
            for source in select.select([one, other], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                (other if source is one else one).sendall(data)


@pytest.fixture
def proxy(router, monkeypatch, authority, tmp_path, request):
    """An egress proxy that wants a password, and finds every name on this machine."""
    authority.cert_pem.write_to_path(tmp_path / "system.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    origins.tls_context.cache_clear()
    wanted = "Basic " + base64.b64encode(b"me:p@ss").decode()

    def respond(peer, asked):
        if asked.headers.get("proxy-authorization") != wanted:
            return response(b"", 407)
        if asked.head.method != b"CONNECT":
            return response({"url": asked.head.target.decode()})
        port = int(asked.head.target.rpartition(b":")[2])
        peer.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        relay(peer.socket, socket.create_connection(("127.0.0.1", port)))
        return peer.close()

    scheme = getattr(request, "param", "http")
    server = secure_server(router, authority) if scheme == "https" else router.server()
    server.respond = respond
    monkeypatch.setenv("no_proxy", "direct.test")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"{scheme}://me:p%40ss@localhost:{server.port}")
    yield server
    origins.tls_context.cache_clear()


@pytest.mark.parametrize("proxy", ["http", "https"], indirect=True)
def test_a_tls_backend_is_reached_through_a_tunnel(router, authority, proxy):
    backend = secure_server(router, authority, "model.test")
    router.route(stable={"url": backend.url})
    sizes = [2, 3_000_000, 2]
    assert [router.post(None, b"x" * size).json["size"] for size in sizes] == sizes
    assert [each.head.target.decode() for each in proxy.requests] == [f"model.test:{backend.port}"]
    assert "proxy-authorization" not in backend.requests[0].headers

    router.route(stable={"url": f"https://other.test:{backend.port}"})
    assert "CERTIFICATE_VERIFY_FAILED" in router.post(None).json["error"]["message"]


@pytest.mark.parametrize("proxy", ["http", "https"], indirect=True)
def test_a_plain_backends_request_names_its_whole_url(router, proxy):
    router.route(stable={"url": "http://model.test:8000/base"})
    assert router.post(None, path="/a?b").json == {"url": "http://model.test:8000/base/a?b"}


def test_loopback_is_reached_directly(router, proxy):
    router.route(stable={"url": f"http://localhost:{router.stable.port}"})
    assert (router.post(None).json, proxy.requests) == ({"model": "stable"}, [])


@pytest.mark.parametrize(
    ("scheme", "address", "status", "cause"),
    [
        ("https", "me:hunter2@127.0.0.1:{port}", 502, "the proxy answered 407"),
        ("http", "me:hunter2@127.0.0.1:{port}", 502, "asks for credentials"),
        ("https", "me:hunter2@127.0.0.1:{closed}", 502, "through the egress proxy"),
        ("https", "ftp://me:hunter2@127.0.0.1:{port}", 503, "v1"),
        ("https", "http://me:hunter2", 503, "v1"),
    ],
)
def test_a_proxy_that_fails_is_named_and_its_password_is_not(
    router, proxy, monkeypatch, scheme, address, status, cause
):
    monkeypatch.setenv(f"{scheme}_proxy", address.format(port=proxy.port, closed=free_port()))
    router.route(stable={"url": f"{scheme}://model.test"})
    got = router.post(None)
    assert (got.status, cause in got.json["error"]["message"]) == (status, True)
    problems = " ".join(router.evidence().all("problems"))
    assert ("egress proxy" in problems) == (status == 503)
    assert "hunter2" not in problems + got.body.decode()
