"""Requests and responses pass unchanged, and only well-formed ones pass."""

import time

import pytest

from rampgate.router import limits
from tests.support.sockets import STREAM, chunk, post, response

CHUNKED = b"POST / HTTP/1.1\r\nHost: r\r\nTransfer-Encoding: chunked\r\n\r\n"
GET = b"GET / HTTP/1.1\r\nHost: r\r\n\r\n"


def echo(peer, request):
    return response(request.body)


@pytest.mark.parametrize("path", ["/a%2Fb/../c//d?x=%20&y=+&&", "/.", "/a;b=c?", "//x"])
def test_a_path_is_not_normalised(router, path):
    router.post(None, path=path)
    assert router.stable.requests[0].head.target == path.encode()


def test_unescaped_utf8_in_a_target_is_escaped(router):
    router.post(None, path="/é?q=é%20")
    assert router.stable.requests[0].head.target == b"/%C3%A9?q=%C3%A9%20"


def test_repeated_and_non_ascii_headers_keep_their_case_order_and_bytes(router):
    sent = [(b"X-Tag", b"b"), (b"x-name", b"Zo\xc3\xab \xe9"), (b"X-TAG", b"a"), (b"Empty", b"")]
    sent += [(b"traceparent", b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")]
    lines = b"".join(b"%b: %b\r\n" % pair for pair in sent)
    router.stable.always(b"HTTP/1.1 200 Fine by me\r\n" + lines + b"Content-Length: 0\r\n\r\n")
    got = router.connect().ask(b"GET / HTTP/1.1\r\nHost: r\r\n" + lines + b"\r\n")
    assert router.stable.requests[0].head.headers.raw_items()[1:6] == sent
    assert got.head.headers.raw_items()[:5] == sent
    assert got.head.reason == b"Fine by me"


def test_hop_by_hop_headers_stop_at_the_router(router):
    hops = "Connection: x-hop, content-length\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n"
    router.stable.always(response(extra=hops))
    got = router.post(None, b"body", extra=hops + "TE: trailers\r\nProxy-Authorization: x\r\n")
    seen = router.stable.requests[0]
    gone = {"connection", "x-hop", "keep-alive", "te", "proxy-authorization"}
    assert not gone & (seen.headers.keys() | got.headers.keys())
    assert (seen.body, got.body) == (b"body", b"{}")


def test_only_the_router_sets_its_own_headers(router):
    forged = "X-Rampgate-Arm: candidate\r\nx-rampgate-shadow: 1\r\nx-rampgate-backend: v9\r\n"
    router.stable.always(response(extra=forged))
    got = router.post(None, extra=forged + "x-rampgate-via: evil\r\nx-rampgate-request-id: 1\r\n")
    seen = [pair for pair in router.stable.requests[0].head.headers if b"rampgate" in pair[0]]
    assert [name for name, _ in seen] == [
        b"x-rampgate-arm", b"x-rampgate-via", b"x-rampgate-request-id",
    ]  # fmt: skip
    assert seen[0][1] == b"stable"
    assert {name: value for name, value in got.headers.items() if "rampgate" in name} == {
        "x-rampgate-backend": "v1",
        "x-rampgate-request-id": seen[2][1].decode(),
    }


def test_pipelined_requests_are_answered_in_order(router):
    router.stable.respond = router.candidate.respond = echo
    client = router.connect()
    chunked = CHUNKED + chunk(b"c\r\n\r\n") + chunk(b"")
    client.send(b"".join(post(n, b"%d" % n) + b"\r\n" * (n % 2) + chunked for n in range(50)))
    bodies = [client.read().body for _ in range(100)]
    assert bodies == [body for n in range(50) for body in (b"%d" % n, b"c\r\n\r\n")]


def test_a_request_may_come_a_byte_at_a_time(router):
    router.stable.respond = echo
    client = router.connect()
    for byte in CHUNKED + chunk(b"one") + chunk(b"") + post(None, b"two"):
        client.send(bytes([byte]))
        time.sleep(0.001)
    assert [client.read().body, client.read().body] == [b"one", b"two"]


def test_expect_100_continue_gets_leave_to_send_the_body(router):
    client = router.connect()
    client.send(post(None, b"body", extra="Expect: 100-continue\r\n")[:-4])
    assert client.socket.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert client.ask(b"body").status == 200
    assert router.stable.requests[0].body == b"body"


def test_interim_responses_come_before_the_final_one(router):
    router.stable.always(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * 2 + response(b"done"))
    got = router.post(None)
    assert (got.interim, got.body) == ([103, 103], b"done")


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("HEAD", b"200 OK\r\nContent-Length: 50"),
        ("HEAD", b"200 OK\r\nTransfer-Encoding: chunked"),
        ("HEAD", b"200 OK"),
        ("GET", b"204 No Content"),
        ("GET", b"304 Not Modified\r\nContent-Length: 50"),
    ],
)
def test_both_connections_are_reused_after_a_response_with_no_body(router, method, head):
    client = router.connect()
    router.stable.always(b"HTTP/1.1 %b\r\n\r\n" % head)
    got = client.ask(GET.replace(b"GET", method.encode()), method)
    assert got.headers.get("content-length") == ("50" if b"50" in head else None)
    router.stable.always(response(b"next"))
    assert client.ask(GET).body == b"next"
    assert len(router.stable.peers) == 1


def test_trailers_pass_both_ways(router):
    router.stable.always(STREAM + chunk(b"out") + b"0\r\nX-Sum: 2\r\n\r\n")
    trailers = b"0\r\nX-Sum: 1\r\nx-rampgate-arm: candidate\r\n\r\n"
    got = router.connect().ask(CHUNKED + b"2;ext=1\r\nin\r\n" + trailers)
    assert (got.body, got.trailers) == (b"out", [(b"x-sum", b"2")])
    seen = router.stable.requests[0]
    assert (seen.body, seen.trailers) == (b"in", [(b"x-sum", b"1")])


def test_an_offer_of_h2c_is_served_as_http_1(router):
    router.stable.respond = echo
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMA\r\n"
    client = router.connect()
    assert [client.ask(post(None, b"body", extra=offer)).body for _ in "12"] == [b"body"] * 2
    assert not {"upgrade", "http2-settings"} & router.stable.requests[0].headers.keys()


def test_an_http_1_0_client_gets_no_chunks_and_no_interim_responses(router):
    router.stable.always(
        b"HTTP/1.1 103 X\r\n\r\n" + STREAM + chunk(b"a") + chunk(b"b") + chunk(b"")
    )
    got = router.connect().ask(b"GET / HTTP/1.0\r\n\r\n")
    assert (got.body, got.interim) == (b"ab", [])
    assert "transfer-encoding" not in got.headers


def test_an_http_1_0_connection_stays_open_only_on_request(router):
    client = router.connect()
    kept = client.ask(b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n")
    assert kept.headers["connection"] == "keep-alive"
    assert client.ask(b"GET / HTTP/1.0\r\n\r\n").status == 200
    assert client.closed()


def test_a_response_that_ends_with_its_connection_leaves_the_clients_open(router):
    def until_close(peer, request):
        peer.send(b"HTTP/1.0 200 OK\r\n\r\nall of it")
        peer.close()

    router.stable.respond = until_close
    client = router.connect()
    assert [client.ask(GET).body for _ in "12"] == [b"all of it"] * 2


def test_an_absolute_url_names_only_a_path(router):
    router.connect().ask(b"GET http://elsewhere.invalid/a?b HTTP/1.1\r\nHost: r\r\n\r\n")
    assert router.stable.requests[0].head.target == b"/a?b"


@pytest.mark.parametrize(
    "request_",
    [
        post(None, b"0\r\n\r\n", extra="Transfer-Encoding: chunked\r\n"),
        post(None, extra="Content-Length: 2\r\n"),
        post(None, extra="Upgrade: h2c\r\nConnection: upgrade\r\nTransfer-Encoding: chunked\r\n"),
        post(None, extra="Host: second\r\n"),
        post(None, extra="A: folded\r\n value\r\n"),
        post(None, extra="A : b\r\n"),
        post(None, extra="A: b\nTransfer-Encoding: chunked\r\n"),
        CHUNKED.replace(b"chunked", b"gzip, chunked") + chunk(b""),
        CHUNKED.replace(b"1.1", b"1.0") + chunk(b""),
        CHUNKED + b"zz\r\n",
        CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
        CHUNKED + b"1;a\nb\r\nc\r\n0\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\nHost: r\n\n",
        b"CONNECT example.invalid:443 HTTP/1.1\r\nHost: r\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
    ],
)
def test_an_ambiguous_request_reaches_no_backend(router, request_):
    client = router.connect()
    assert client.ask(request_).status == 400
    assert client.closed()
    assert not router.stable.peers


def test_http_2_is_refused_by_name(router):
    assert router.connect().ask(GET.replace(b"1.1", b"2.0")).status == 505


@pytest.mark.parametrize("piece", [10**9, 1000])
@pytest.mark.parametrize(("over", "status"), [(0, 200), (1, 431), (5_000_000, 431)])
def test_a_head_may_reach_its_limit_and_no_more(router, over, status, piece):
    padding = "a" * (limits.HEAD + over - len(post(None, b"", extra="X: \r\n")))
    data, client = post(None, b"", extra=f"X: {padding}\r\n"), router.connect()
    for start in range(0, min(len(data), 200 * piece), piece):
        client.send(data[start : start + piece])
    assert client.read().status == status


def test_endless_trailers_are_refused(router):
    assert router.connect().ask(CHUNKED + b"0\r\nX: " + b"a" * 1_000_000).status == 431


@pytest.mark.parametrize(
    "bad",
    [
        b"SSH-2.0-OpenSSH\r\n",
        response(extra="Transfer-Encoding: chunked\r\n"),
        response(extra=f"X: {'a' * limits.HEAD}\r\n"),
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        STREAM + b"zz\r\n",
    ],
    ids=["no http", "two lengths", "huge head", "unasked upgrade", "bad chunk"],
)
def test_a_malformed_response_is_a_502(router, bad):
    router.stable.always(bad)
    got = router.post(None)
    assert got.status == 502
    assert got.json["error"]["message"].startswith("v1 did not answer: ")


@pytest.mark.parametrize("first", [response(b"mine"), STREAM + chunk(b"mine") + chunk(b"")])
def test_bytes_after_a_response_reach_nobody(router, first):
    client = router.connect()
    router.stable.always(first + response(b"stray"))
    assert client.ask(GET).body == b"mine"
    router.stable.always(response(b"next"))
    assert client.ask(GET).body == b"next"
