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
from tests.support.sockets import STREAM, answer, chunk, post

CHUNKED = b"POST / HTTP/1.1\r\nHost: r\r\nx-user-id: u\r\nTransfer-Encoding: chunked\r\n\r\n"
MEGABYTE = random.Random(1).randbytes(2**20)


@pytest.mark.parametrize("protocol", ["json", "openai"])
def test_the_client_has_the_first_event_before_the_second_is_sent_while_mirroring(rig, protocol):
    seen = threading.Event()

    def stream(peer, request):
        peer.send(STREAM + chunk(b"data: 1\n\n"))
        assert seen.wait(30)
        return chunk(b"data: 2\n\n") + chunk(b"")

    rig.route(SHADOW, protocol=protocol)
    rig.stable.respond = stream
    client = rig.connect()
    client.send(post(path="/v1/chat/completions"))
    got = client.begin()
    assert client.event().data == b"data: 1\n\n"
    eventually(lambda: rig.candidate.requests)
    seen.set()
    assert client.finish(got).body == b"data: 2\n\n"


@pytest.mark.parametrize(
    ("version", "begun", "ending"),
    [
        (b"1.1", STREAM + chunk(b"part"), "close"),
        (b"1.1", answer(b"part of it")[:-3], "close"),
        (b"1.1", b"HTTP/1.1 200 OK\r\n\r\npart", "reset"),
        (b"1.0", STREAM + chunk(b"part"), "close"),
    ],
)
def test_a_backend_that_dies_in_mid_answer_never_gives_a_clean_end(rig, version, begun, ending):
    seen = threading.Event()

    def die(peer, request):
        peer.send(begun)
        seen.wait(30)
        getattr(peer, ending)()

    rig.candidate.respond = die
    client = rig.connect()
    client.send(post(rig.unit(CANDIDATE)).replace(b"1.1", version))
    got = client.begin()
    seen.set()
    with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
        client.finish(got)
    assert rig.evidence().values(CANDIDATE) == (1, 1)
    assert not rig.stable.requests


def test_a_stream_that_falls_silent_is_broken_off_but_a_long_one_is_not(rig):
    def trickle(peer, request):
        peer.send(STREAM)
        for _ in range(15):
            peer.send(chunk(b"x"))
            time.sleep(0.1)

    rig.route(stable={"timeout": "1s"})
    rig.stable.respond = trickle
    client = rig.connect()
    client.send(post(None))
    client.begin()
    received = b""
    with pytest.raises(h11.RemoteProtocolError):
        while True:
            received += client.event().data
    assert received == b"x" * 15


def test_a_client_that_leaves_cancels_the_backends_call(rig):
    gone, client = rig.stable.hang(), rig.connect()
    client.send(post(None))
    eventually(lambda: rig.stable.requests)
    client.close()
    assert eventually(lambda: gone) == [True]


def test_an_upload_reaches_the_backend_as_it_comes_and_the_shadow_whole(rig):
    first = []

    def read_in_parts(peer, request):
        first.append(peer.event().data)
        return answer(peer.finish(request).body)

    rig.route(SHADOW)
    rig.stable.streams, rig.stable.respond = True, read_in_parts
    client = rig.connect()
    client.send(CHUNKED + chunk(b"one"))
    assert eventually(lambda: first) == [b"one"]
    assert client.ask(chunk(b"two") + chunk(b"")).body == b"two"
    assert eventually(lambda: rig.candidate.requests)[0].body == b"onetwo"


@pytest.mark.parametrize("stages", [canary(1), SHADOW])
def test_a_huge_upload_passes_whole_and_is_not_mirrored(rig, stages):
    rig.route(stages)
    rig.stable.respond = lambda peer, request: answer(hashlib.sha256(request.body).digest())
    body = MEGABYTE * 40
    got = rig.connect().ask(CHUNKED + chunk(body) + chunk(b""))
    assert got.body == hashlib.sha256(body).digest()
    assert rig.evidence().total("shed") == (stages is SHADOW)
    assert not rig.candidate.requests


def test_an_answer_before_the_upload_ends_leaves_the_connection_usable(rig):
    rig.stable.streams = True
    rig.stable.always(answer(status=413))
    client = rig.connect()
    assert client.ask(post(None, MEGABYTE)[:-500_000]).status == 413
    rig.stable.streams = False
    rig.stable.always(answer(b"next"))
    assert client.ask(MEGABYTE[-500_000:] + post(None)).body == b"next"


def pour(peer, count, progress):
    with contextlib.suppress(OSError):
        for _ in range(count):
            peer.send(MEGABYTE)
            progress.append(1)


def test_a_slow_reader_holds_the_backend_back_without_timing_it_out(rig):
    sent = []

    def flood(peer, request):
        peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (100 << 20))
        pour(peer, 100, sent)

    rig.route(stable={"timeout": "1s"})
    rig.stable.respond = flood
    client = rig.connect()
    client.send(post(None))
    eventually(lambda: sent)
    assert settled(lambda: len(sent), quiet=0.7) < 60
    assert len(client.read().body) == 100 << 20


def test_a_slow_backend_holds_an_upload_back(rig):
    sent, go = [], threading.Event()

    def dawdle(peer, request):
        go.wait(30)
        return answer(len(peer.finish(request).body))

    rig.stable.streams, rig.stable.respond = True, dawdle
    client = rig.connect()
    client.send(b"PUT / HTTP/1.1\r\nHost: r\r\nContent-Length: %d\r\n\r\n" % (100 << 20))
    threading.Thread(target=pour, args=(client, 100, sent)).start()
    eventually(lambda: sent)
    assert settled(lambda: len(sent)) < 60
    go.set()
    assert client.read().json == 100 << 20


def test_a_client_that_never_reads_is_dropped(rig, limit):
    limit(STALL_TIMEOUT=0.2)
    ended = []

    def flood(peer, request):
        peer.send(b"HTTP/1.1 200 OK\r\n\r\n")
        pour(peer, 1000, [])
        ended.append(True)

    rig.candidate.respond = flood
    rig.connect().send(post(rig.unit(CANDIDATE)))
    eventually(lambda: ended, timeout=20)
    assert rig.evidence().values(CANDIDATE) == (1, 0)


def test_a_head_that_trickles_in_times_out(rig, limit):
    limit(HEAD_TIMEOUT=0.3)
    client = rig.connect()
    client.send(b"GET / HTTP/1.1\r\n")
    client.socket.settimeout(0.05)

    def refused():
        client.send(b"a: b\r\n")
        return client.socket.recv(99)

    assert eventually(refused, timeout=20).startswith(b"HTTP/1.1 408 ")


def test_a_body_that_stalls_times_out_through_no_fault_of_the_backend(rig, limit):
    limit(STALL_TIMEOUT=0.5)
    rig.route(candidate={"timeout": "300ms"}, threshold=100)
    assert rig.connect().ask(post(rig.unit(CANDIDATE), b"body")[:-1]).status == 408
    evidence = rig.evidence()
    assert evidence.values(CANDIDATE, 0) == evidence.values(CANDIDATE, 1) == (0, 0)


def test_a_websocket_is_tunnelled_and_not_mirrored(rig):
    def shout(socket):
        socket.send("hello")
        for message in socket:
            socket.send(message.upper())

    with websockets.sync.server.serve(shout, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stable = {"url": f"http://127.0.0.1:{server.socket.getsockname()[1]}", "trusted": False}
        rig.route(SHADOW, stable=stable, match={"methods": ["GET"]})
        url, unit = rig.url.replace("http", "ws"), {"x-user-id": "u"}
        with websockets.sync.client.connect(
            url, additional_headers=unit, max_size=None, proxy=None
        ) as client:
            assert client.recv(30) == "hello"
            client.send(MEGABYTE * 4)
            assert client.recv(30) == (MEGABYTE * 4).upper()
    eventually(lambda: not rig.call(rig.worker.stats).connections)
    assert not rig.candidate.peers


def test_a_drain_finishes_what_is_in_flight_and_takes_nothing_new(rig):
    go = threading.Event()
    rig.candidate.respond = lambda peer, request: go.wait(30) and answer(b"late")
    busy, idle = rig.connect(), rig.connect()
    idle.ask(post(None))
    busy.send(post(rig.unit(CANDIDATE)))
    eventually(lambda: rig.candidate.requests)
    rig.stop(drain=60)
    assert idle.closed()
    with pytest.raises(ConnectionRefusedError):
        rig.connect()
    go.set()
    got = busy.read()
    assert (got.body, got.headers["connection"]) == (b"late", "close")
    evidence = rig.evidence()
    assert evidence.values(CANDIDATE) == (1, 0)
    assert [batch.closing for batch in evidence.batches][-2:] == [False, True]
