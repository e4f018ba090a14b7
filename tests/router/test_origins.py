"""A backend's private certificates, and the egress proxy on the way to it."""

import base64
import contextlib
import select
import socket
import ssl

import pytest
import trustme

from rampgate.evidence.batch import PreflightCall
from rampgate.router import endpoints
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
    case = '{"name": "a", "request": {}, "checks": [{"lacks": {"pattern": "a"}}]}'
    router.controller.calls = [PreflightCall("a", "run-1", CANDIDATE, "/", b"{}", case)]
    assert "x-forwarded-for" not in eventually(lambda: backend.requests)[0].headers
    assert backend.peers[0].socket.getpeercert()["subjectAltName"] == (("DNS", "router"),)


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
    endpoints.tls_context.cache_clear()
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
    endpoints.tls_context.cache_clear()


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


@pytest.fixture
def socks_proxy(proxy, monkeypatch):
    """A SOCKS 5 proxy in its place. It gives the hosts that were asked for."""
    asked = []

    def serve(client):
        with client, client.makefile("rb", 0) as stream:

            def counted():
                return stream.read(stream.read(1)[0])

            assert (stream.read(1), 2 in counted()) == (b"\x05", True)
            client.sendall(b"\x05\x02")
            admitted = (stream.read(1), counted(), counted()) == (b"\x01", b"me", b"p@ss")
            client.sendall(b"\x01\x00" if admitted else b"\x01\x01")
            if admitted:
                assert stream.read(4) == b"\x05\x01\x00\x03"
                asked.append(counted())
                backend = socket.create_connection(("127.0.0.1", int.from_bytes(stream.read(2))))
                client.sendall(b"\x05\x00\x00\x01" + bytes(6))
                relay(client, backend)

    proxy._serve = serve
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("all_proxy", f"socks5://me:p%40ss@127.0.0.1:{proxy.port}")
    return asked


def test_a_socks_proxy_carries_both_schemes(router, authority, proxy, socks_proxy, monkeypatch):
    router.route(stable={"url": secure_server(router, authority, "secure.test").url})
    assert router.post(None).json["size"] == 2
    router.route(stable={"url": f"http://plain.test:{router.stable.port}"})
    assert router.post(None).json == {"model": "stable"}
    assert router.stable.requests[0].head.target == b"/predict"
    assert "proxy-authorization" not in router.stable.requests[0].headers
    assert socks_proxy == [b"secure.test", b"plain.test"]

    monkeypatch.setenv("all_proxy", f"socks5h://me:wrong@127.0.0.1:{proxy.port}")
    router.route(stable={"url": "http://other.test"})
    assert "refuses its credentials" in router.post(None).json["error"]["message"]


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
