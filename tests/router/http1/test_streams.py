"""Streams, uploads and tunnels, and peers that are slow, leave or die."""

import contextlib
import hashlib
import random
import threading
import time

import h11
import pytest
import websockets.sync.client
import websockets.sync.server

from rampgate.spec.state import CANDIDATE
from tests.support.processes import eventually
from tests.support.router import SHADOW, canary, settled
from tests.support.sockets import STREAM, chunk, post, response

CHUNKED = b"POST / HTTP/1.1\r\nHost: r\r\nx-user-id: u\r\nTransfer-Encoding: chunked\r\n\r\n"
MEGABYTE = random.Random(1).randbytes(2**20)


@pytest.mark.parametrize("protocol", ["json", "openai"])
def test_the_client_has_the_first_event_before_the_second_is_sent_while_mirroring(router, protocol):
    seen = threading.Event()

    def stream(peer, request):
        peer.send(STREAM + chunk(b"data: 1\n\n"))
        assert seen.wait(30)
        return chunk(b"data: 2\n\n") + chunk(b"")

    router.route(SHADOW, protocol=protocol)
    router.stable.respond = stream
    client = router.connect()
    client.send(post(path="/v1/chat/completions"))
    got = client.begin()
    assert client.event().data == b"data: 1\n\n"
    eventually(lambda: router.candidate.requests)
    seen.set()
    assert client.finish(got).body == b"data: 2\n\n"


@pytest.mark.parametrize(
    ("version", "begun", "ending"),
    [
        (b"1.1", STREAM + chunk(b"part"), "close"),
        (b"1.1", response(b"part of it")[:-3], "close"),
        (b"1.1", b"HTTP/1.1 200 OK\r\n\r\npart", "reset"),
        (b"1.0", STREAM + chunk(b"part"), "close"),
    ],
)
def test_a_backend_that_dies_in_mid_response_never_gives_a_clean_end(
    router, version, begun, ending
):
    seen = threading.Event()

    def die(peer, request):
        peer.send(begun)
        seen.wait(30)
        getattr(peer, ending)()

    router.candidate.respond = die
    client = router.connect()
    client.send(post(router.unit(CANDIDATE)).replace(b"1.1", version))
    got = client.begin()
    seen.set()
    with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
        client.finish(got)
    assert router.evidence().values(CANDIDATE) == (1, 1)
    assert not router.stable.requests


def test_a_stream_that_falls_silent_is_broken_off_but_a_long_one_is_not(router):
    def trickle(peer, request):
        peer.send(STREAM)
        for _ in range(15):
            peer.send(chunk(b"x"))
            time.sleep(0.1)

    router.route(stable={"timeout": "1s"})
    router.stable.respond = trickle
    client = router.connect()
    client.send(post(None))
    client.begin()
    received = b""
    with pytest.raises(h11.RemoteProtocolError):
        while True:
            received += client.event().data
    assert received == b"x" * 15


def test_a_client_that_leaves_cancels_the_backends_call(router):
    gone, client = router.stable.hang(), router.connect()
    client.send(post(None))
    eventually(lambda: router.stable.requests)
    client.close()
    assert eventually(lambda: gone) == [True]


def test_an_upload_reaches_the_backend_as_it_comes_and_the_shadow_whole(router):
    first = []

    def read_in_parts(peer, request):
        first.append(peer.event().data)
        return response(peer.finish(request).body)

    router.route(SHADOW)
    router.stable.streams, router.stable.respond = True, read_in_parts
    client = router.connect()
    client.send(CHUNKED + chunk(b"one"))
    assert eventually(lambda: first) == [b"one"]
    assert client.ask(chunk(b"two") + chunk(b"")).body == b"two"
    assert eventually(lambda: router.candidate.requests)[0].body == b"onetwo"


@pytest.mark.parametrize("stages", [canary(1), SHADOW])
def test_a_huge_upload_passes_whole_and_is_not_mirrored(router, stages):
    router.route(stages)
    router.stable.respond = lambda peer, request: response(hashlib.sha256(request.body).digest())
    body = MEGABYTE * 40
    got = router.connect().ask(CHUNKED + chunk(body) + chunk(b""))
    assert got.body == hashlib.sha256(body).digest()
    assert router.evidence().total("shed") == (stages is SHADOW)
    assert not router.candidate.requests


def test_a_response_before_the_upload_ends_leaves_the_connection_usable(router):
    router.stable.streams = True
    router.stable.always(response(status=413))
    client = router.connect()
    assert client.ask(post(None, MEGABYTE)[:-500_000]).status == 413
    router.stable.streams = False
    router.stable.always(response(b"next"))
    assert client.ask(MEGABYTE[-500_000:] + post(None)).body == b"next"


def pour(peer, count, progress):
    with contextlib.suppress(OSError):
        for _ in range(count):
            peer.send(MEGABYTE)
            progress.append(1)


def test_a_slow_reader_holds_the_backend_back_without_timing_it_out(router):
    sent = []

    def flood(peer, request):
        peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (100 << 20))
        pour(peer, 100, sent)

    router.route(stable={"timeout": "1s"})
    router.stable.respond = flood
    client = router.connect()
    client.send(post(None))
    eventually(lambda: sent)
    assert settled(lambda: len(sent), quiet=0.7) < 60
    assert len(client.read().body) == 100 << 20


def test_a_slow_backend_holds_an_upload_back(router):
    sent, go = [], threading.Event()

    def dawdle(peer, request):
        go.wait(30)
        return response(len(peer.finish(request).body))

    router.stable.streams, router.stable.respond = True, dawdle
    client = router.connect()
    client.send(b"PUT / HTTP/1.1\r\nHost: r\r\nContent-Length: %d\r\n\r\n" % (100 << 20))
    threading.Thread(target=pour, args=(client, 100, sent)).start()
    eventually(lambda: sent)
    assert settled(lambda: len(sent)) < 60
    go.set()
    assert client.read().json == 100 << 20


def test_a_client_that_never_reads_is_dropped(router, limit):
    limit(STALL_TIMEOUT=0.2)
    ended = []

    def flood(peer, request):
        peer.send(b"HTTP/1.1 200 OK\r\n\r\n")
        pour(peer, 1000, [])
        ended.append(True)

    router.candidate.respond = flood
    router.connect().send(post(router.unit(CANDIDATE)))
    eventually(lambda: ended, timeout=20)
    endings = router.evidence().endings(CANDIDATE)
    assert (endings.abandoned, endings.total) == (1, 1)


def test_a_head_that_trickles_in_times_out(router, limit):
    limit(HEAD_TIMEOUT=0.3)
    client = router.connect()
    client.send(b"GET / HTTP/1.1\r\n")
    client.socket.settimeout(0.05)

    def refused():
        client.send(b"a: b\r\n")
        return client.socket.recv(99)

    assert eventually(refused, timeout=20).startswith(b"HTTP/1.1 408 ")


def test_a_body_that_stalls_times_out_through_no_fault_of_the_backend(router, limit):
    limit(STALL_TIMEOUT=0.5)
    router.route(candidate={"timeout": "300ms"}, threshold=100)
    assert router.connect().ask(post(router.unit(CANDIDATE), b"body")[:-1]).status == 408
    evidence = router.evidence()
    assert evidence.values(CANDIDATE, 0) == evidence.values(CANDIDATE, 1) == (0, 0)


def test_a_websocket_is_tunnelled_and_not_mirrored(router):
    def shout(socket):
        socket.send("hello")
        for message in socket:
            socket.send(message.upper())

    with websockets.sync.server.serve(shout, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stable = {"url": f"http://127.0.0.1:{server.socket.getsockname()[1]}", "trusted": False}
        router.route(SHADOW, stable=stable, match={"methods": ["GET"]})
        url, unit = router.url.replace("http", "ws"), {"x-user-id": "u"}
        with websockets.sync.client.connect(
            url, additional_headers=unit, max_size=None, proxy=None
        ) as client:
            assert client.recv(30) == "hello"
            client.send(MEGABYTE * 4)
            assert client.recv(30) == (MEGABYTE * 4).upper()
    eventually(lambda: not router.call(router.worker.stats).connections)
    assert not router.candidate.peers


def test_a_drain_finishes_what_is_in_flight_and_takes_nothing_new(router):
    go = threading.Event()
    late = b'{"model": "late"}'
    router.candidate.respond = lambda peer, request: go.wait(30) and response(late)
    busy, idle = router.connect(), router.connect()
    idle.ask(post(None))
    busy.send(post(router.unit(CANDIDATE)))
    eventually(lambda: router.candidate.requests)
    router.stop(drain=60)
    assert idle.closed()
    with pytest.raises(ConnectionRefusedError):
        router.connect()
    go.set()
    got = busy.read()
    assert (got.body, got.headers["connection"]) == (late, "close")
    evidence = router.evidence()
    assert evidence.values(CANDIDATE) == (1, 0)
    assert [batch.closing for batch in evidence.batches][-2:] == [False, True]
