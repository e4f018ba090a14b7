"""No input makes the proxy and a backend disagree on where a message ends.

Seeded, damaged byte streams go through a real client connection, proxy and backend connection. Only
the sockets are left out, so that a stream can be cut into reads at any byte, and thousands tried.
h11 reads what comes out, and what went in.
"""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import h11
import pytest

from rampgate.router.clients import Frontend
from rampgate.router.counters import WorkerCounters
from rampgate.router.dispatch import Dispatcher
from rampgate.router.http1.downstream import Downstream
from rampgate.router.http1.pool import UpstreamPool
from rampgate.router.origins import Origin
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.ship import BatchQueue, WorkerState
from rampgate.routing import routing_of
from tests.support.router import KEY, status_of, version
from tests.support.sockets import post, response

FRAGMENTS = [
    b"\r\n", b"\n", b"\r", b"\r\n\r\n", b" ", b"\t", b":", b";", b",", b"\0", b"\x0b", b"\x85",
    b"0", b"5", b"-", b"+", b"0x", b"0\r\n\r\n", b"9" * 20, b'"', b"\r\n ", b"chunked",
    b"\r\nContent-Length: 3", b"\r\ncontent-length:0", b"\r\nTransfer-Encoding: chunked",
    b"\r\nTransfer-Encoding: identity", b"\r\nTransfer-Encoding:", b"\nTransfer-Encoding: chunked",
    b"\r\nConnection: content-length, transfer-encoding", b"\r\nConnection: close",
    b"\r\nConnection: upgrade\r\nUpgrade: h2c", b"\r\nExpect: 100-continue", b"\r\nx-rampgate-a",
    post(None, b"smuggled"), response(b"stray"),
]  # fmt: skip
CASES = [2000, pytest.param(50_000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]


def framed(chance, line):
    """A valid message, whose body looks like framing."""
    parts = chance.choices(FRAGMENTS, k=chance.randrange(4))
    head = line + b"\r\nHost: r\r\nA: b"
    if chance.random() < 0.5:
        return head + b"\r\nContent-Length: %d\r\n\r\n%b" % (sum(map(len, parts)), b"".join(parts))
    extension, trailer = chance.choice([b"", b";a=b"]), chance.choice([b"", b"T: 1\r\n"])
    chunks = b"".join(b"%x%b\r\n%b\r\n" % (len(part), extension, part) for part in parts)
    return head + b"\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (chunks, trailer)


def damaged(chance, data):
    for _ in range(chance.choice([0, 1, 1, 2, 3])):
        breaks = [i for i in range(len(data)) if data[i : i + 2] == b"\r\n"] or [0]
        at = chance.choice([chance.choice(breaks), chance.randrange(len(data) + 1)])
        data = data[:at] + chance.choice([b"", *FRAGMENTS]) + data[at + chance.choice([0, 0, 1]) :]
    return data


def reads(chance, data):
    cuts = sorted(chance.sample(range(len(data)), min(len(data), chance.choice([0, 3, 40]))))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True) if a < b]


def parsed(data, role, closed=False):
    """The whole messages in a stream, the bytes after them, and whether h11 refused those."""
    messages = []
    while data := data.lstrip(b"\r\n"):
        parser, body = h11.Connection(role), b""
        if role is h11.CLIENT:
            parser.send(h11.Request(method="GET", target="/", headers=[("host", "-")]))
        parser.receive_data(data)
        if closed:
            parser.receive_data(b"")
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    return messages, data, False
                if isinstance(event, h11.Data):
                    body += event.data
                else:
                    name = event.target if role is h11.SERVER else event.status_code
        except h11.RemoteProtocolError:
            return messages, data, True
        messages.append((name, body))
        data = parser.trailing_data[0]
    return messages, b"", False


class Wire:
    """A transport that keeps what is written to it."""

    def __init__(self, protocol):
        self.protocol, self.written, self.ended = protocol, b"", False
        protocol.connection_made(self)

    def write(self, data):
        assert not self.ended
        self.written += data

    def close(self):
        self.ended = True

    abort = write_eof = close

    def is_closing(self):
        return self.ended

    def get_extra_info(self, name):
        return self if name == "socket" else None

    def pause_reading(self, *_):
        pass

    resume_reading = setsockopt = pause_reading


@pytest.fixture
async def proxy(monkeypatch):
    async def connect(origin, factory, timeout):
        proxy.wires.append(Wire(factory()))
        return proxy.wires[-1].protocol

    monkeypatch.setattr(Origin, "connect", connect)
    counters = WorkerCounters()
    settings = RouterSettings(key=KEY, listen=("", 0), controller="")
    dispatcher = Dispatcher(settings, BatchQueue(counters, WorkerState), ScoringProcess())
    backend = version("v1", "http://127.0.0.1:1")
    dispatcher.follow(routing_of(status_of(backend, backend)))
    frontend = Frontend(dispatcher.dispatch, counters, dispatcher.in_flight.descriptors)
    proxy = SimpleNamespace(dispatcher=dispatcher, frontend=frontend, pool=UpstreamPool())
    return proxy


@contextlib.contextmanager
def connection(proxy):
    proxy.wires, client = [], Wire(Downstream(proxy.frontend, proxy.pool))
    yield client
    client.protocol.connection_lost(None)
    for wire in proxy.wires:
        wire.protocol.close()
    assert (proxy.dispatcher.in_flight.calls, proxy.frontend.uploads.held) == (set(), 0)


async def answer_whole_requests(proxy, served):
    """Play a backend that answers each request when, by h11's reading, it is whole."""
    quiet = 0
    while (quiet := quiet + 1) < 3:
        await asyncio.sleep(0)
        for wire in proxy.wires:
            requests, rest, refused = parsed(wire.written, h11.SERVER)
            assert not refused, wire.written
            if requests:
                assert (len(requests), rest) == (1, b""), wire.written
                wire.written, quiet = b"", 0
                served += requests
                wire.protocol.data_received(response())


@pytest.mark.parametrize("cases", CASES)
async def test_a_backend_reads_each_request_as_the_proxy_did(proxy, cases):
    outcomes = set()
    for seed in range(cases):
        chance, served = random.Random(seed), []
        clean = b"".join(framed(chance, b"POST /%d HTTP/1.1" % n) for n in range(3))
        data = damaged(chance, clean)
        with connection(proxy) as client:
            for piece in reads(chance, data):
                client.protocol.data_received(piece)
                if chance.random() < 0.2:
                    await answer_whole_requests(proxy, served)
            await answer_whole_requests(proxy, served)
            # A connection is pooled only if the backend, too, is between requests.
            idle = proxy.pool.idle[proxy.dispatcher.table.stable.origin]
            assert not any(upstream.transport.written for upstream in idle), seed
        statuses = [status for status, _ in parsed(client.written, h11.CLIENT)[0]]
        assert statuses.count(200) == len(served), seed
        meant = parsed(data, h11.SERVER)[0]
        shared = len(meant) if data == clean else min(len(meant), len(served))
        assert [body for _, body in served[:shared]] == [body for _, body in meant[:shared]], seed
        outcomes.add((len(served), 400 in statuses))
    assert {(3, False), (0, True), (2, True)} <= outcomes


@pytest.mark.parametrize("cases", CASES)
async def test_a_client_reads_one_response_as_the_backend_meant_it_or_sees_it_fail(proxy, cases):
    outcomes = set()
    for seed in range(cases):
        chance = random.Random(seed)
        clean = chance.choice([b"", b"HTTP/1.1 103 X\r\n\r\n"]) + framed(chance, b"HTTP/1.1 200 OK")
        data = damaged(chance, clean)
        with connection(proxy) as client:
            client.protocol.data_received(post(None))
            await asyncio.sleep(0)
            [backend] = proxy.wires
            for piece in reads(chance, data):
                if not backend.ended:
                    backend.protocol.data_received(piece)
            backend.protocol.eof_received()
        got, rest, _ = parsed(client.written, h11.CLIENT)
        meant = parsed(data, h11.CLIENT, closed=True)[0]
        assert (len(got), rest) == (1, b"") or (not got and client.ended), seed
        if data == clean or (got and meant and got[0][0] != 502):
            assert got[0] == meant[0], seed
        outcomes.add(got[0][0] if got else "broken")
    assert {200, 502, "broken"} <= outcomes
