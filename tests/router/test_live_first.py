"""Live traffic has first call on a worker's descriptors, CPU and memory."""

import contextlib
import socket
import threading
import time

import pytest

from rampgate.router import limits
from rampgate.spec.state import CANDIDATE
from tests.support.processes import eventually
from tests.support.router import SHADOW
from tests.support.sockets import STREAM, chunk, post, response


@pytest.fixture
def small_router(limit, request):
    limit(CLIENTS=5)
    return request.getfixturevalue("router")


@pytest.mark.parametrize("sent", [b"", b"POST /pre"], ids=["silent", "half a head"])
def test_idle_clients_give_way_to_a_new_one(small_router, sent):
    idle = [small_router.connect() for _ in range(5)]
    for client in idle:
        client.send(sent)
    eventually(lambda: small_router.post(None).status == 200)
    assert idle[0].closed()
    assert idle[-1].ask(post(None)[len(sent) :]).status == 200


def test_busy_clients_do_not_and_the_new_one_is_told_why(small_router):
    go_on = threading.Event()
    small_router.stable.respond = lambda peer, request: go_on.wait(60) and response()
    busy = [small_router.connect() for _ in range(5)]
    for client in busy:
        client.send(post(None))
    eventually(lambda: len(small_router.stable.requests) == 5)
    assert [small_router.post(None, b"x" * 100_000).status for _ in range(50)] == [503] * 50
    go_on.set()
    assert [client.read().status for client in busy] == [200] * 5


@pytest.mark.parametrize("piece", [chunk(b"x" * 65536), chunk(b"x") * 10_000], ids=["big", "tiny"])
def test_an_endless_shadow_is_read_no_faster_than_its_allowance(router, limit, piece):
    sent = []

    def endless(peer, request):
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        peer.socket.settimeout(0.5)
        peer.send(STREAM)
        with contextlib.suppress(TimeoutError):
            while len(sent) < 2000:
                peer.send(piece)
                sent.append(len(piece))
        held_up.set()

    held_up = threading.Event()
    router.candidate.respond = endless
    router.route(SHADOW)
    limit(SHADOW_CPU=0)
    assert router.post().status == 200
    assert held_up.wait(30)
    assert len(sent) < 2000
    assert [router.post().status for _ in range(5)] == [200] * 5
    assert (len(router.candidate.requests), router.evidence().total("shed")) == (1, 5)


def test_a_shadow_that_waited_for_its_turn_is_neither_failed_nor_slow(router, limit):
    router.route(SHADOW, candidate={"timeout": "1s"}, threshold=1500)
    router.candidate.always(response({"model": "x" * 2_000_000}))
    limit(SHADOW_CPU=0, SHADOW_BURST=1e-6)
    router.call(lambda: router.worker._sweep(time.monotonic(), False))  # The new burst applies.
    router.post()
    time.sleep(2)
    assert router.call(router.worker.stats).calls == 1
    limit(SHADOW_CPU=0.25, SHADOW_BURST=0.025)
    eventually(lambda: not router.call(router.worker.stats).calls)
    evidence = router.evidence()
    assert (evidence.values(CANDIDATE, 0), evidence.values(CANDIDATE, 1)) == ((1, 0), (1, 0))


def test_interim_responses_have_an_end(router):
    router.stable.always(b"HTTP/1.1 100 Continue\r\n\r\n" * (limits.INTERIM_RESPONSES + 1))
    assert "interim responses" in router.post(None).json["error"]["message"]


def test_names_that_hang_take_no_thread_that_another_needs(router, monkeypatch):
    over, real = threading.Event(), socket.getaddrinfo

    def resolve(host, *arguments, **options):
        if host.startswith("hung"):
            over.wait(60)
            raise socket.gaierror
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for number in range(40):
        router.route(SHADOW, candidate={"url": f"http://hung{number}.test"})
        router.post()
    router.route(stable={"url": f"http://localhost:{router.stable.port}"})
    assert router.post(None).status == 200
    over.set()


def test_copies_for_a_shadow_leave_room_for_a_live_rewrite(router, limit):
    limit(UPLOADS=4 * 2**20)
    body = b" " * 1_500_000 + b"{}"
    router.route(SHADOW)
    router.stable.hang()
    for number in range(1, 4):
        router.connect().send(post(body=body))
        eventually(lambda: len(router.stable.requests) == number)  # noqa: B023
    router.route(stable={"url": router.server().url, "body": {"model": "a"}})
    assert router.post(None, body).status == 200


@pytest.mark.parametrize("size", [limits.BACKLOG + 1, 2 * limits.BACKLOG, 5_000_000])
def test_a_large_chunked_copy_arrives_whole(router, size):
    router.route(SHADOW)
    body = bytes(range(251)) * (size // 251) + bytes(size % 251)
    head = b"POST / HTTP/1.1\r\nHost: r\r\nx-user-id: u\r\nTransfer-Encoding: chunked\r\n\r\n"
    router.connect().ask(head + chunk(body) + b"0\r\nX-Sum: 1\r\n\r\n")
    copy = eventually(lambda: router.candidate.requests)[0]
    assert (copy.body == body, copy.trailers) == (True, [(b"x-sum", b"1")])


def test_a_connection_that_was_answered_in_mid_body_is_not_used_again(router):
    router.route(SHADOW)
    router.candidate.streams = True
    closed = []

    def early(peer, request):
        peer.send(response(b"too large", 413))
        time.sleep(0.3)
        with contextlib.suppress(ConnectionError):
            while peer.socket.recv(1 << 20):
                pass
        closed.append(peer.close())

    router.candidate.respond = early
    router.post(body=b"x" * 30_000_000)
    eventually(lambda: router.candidate.requests and not router.call(router.worker.stats).calls)
    assert not router.call(lambda: router.worker._pool.idle[_shadow_origin(router)][:])
    eventually(lambda: closed)


def _shadow_origin(router):
    return router.worker._dispatcher.table.shadows[CANDIDATE].origin
