"""The model's other ports. Versions listen on addresses of their own, as Services do."""

import asyncio
import hashlib
import random
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing

import pytest
import trustme
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from rampgate.router.goodbyes import GOAWAY, Http2Goodbye
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.router.worker import Worker
from rampgate.spec.state import CANDIDATE, State
from rampgate.spec.status import Status
from tests.support.processes import Process, eventually, free_port
from tests.support.programs import program
from tests.support.router import KEY, RecordingController, status_of, units_in, version
from tests.support.sockets import Server, connect, post, response

HOSTS = {"v1": "127.0.0.2", "v2": "127.0.0.3"}
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def frame(kind, flags=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload


SETTINGS = frame(4)


def read(sock, count):
    return sock.recv(count, socket.MSG_WAITALL)


class Relaying:
    """A worker with a port under test and a relayed one."""

    def __init__(self, stack):
        self._stack = stack
        self.controller = stack.enter_context(closing(RecordingController()))
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.tested, self.other = (each.getsockname() for each in listeners)
        self.worker = None
        self.thread = threading.Thread(target=uvloop.run, args=(self._run(listeners),))
        self.thread.start()
        eventually(lambda: self.worker, interval=0.002)
        stack.callback(self.thread.join, 60)
        stack.callback(lambda: self.thread.is_alive() and self.stop(0))

    async def _run(self, listeners):
        self._loop = asyncio.get_running_loop()
        place = {"key": KEY, "listen": self.tested, "controller": self.controller.url}
        self.worker = Worker(
            RouterSettings(**place, relay=(self.other[1],), relay_http2_and_tls=True)
        )
        await self.worker.serve(*listeners)

    def version(self, name, **fields):
        return version(name, f"http://{HOSTS[name]}:{self.tested[1]}", **fields)

    def publish(self, status):
        async def on_its_loop():
            self.worker.publish(status)

        asyncio.run_coroutine_threadsafe(on_its_loop(), self._loop).result()

    def serve(self, name, rejected=None, **fields):
        serving = self.version(name, **fields)
        marks = (self.version(rejected).identity,) if rejected else ()
        state = State(key="key", declared=serving.identity, serving=serving, rejected=marks)
        self.publish(Status(state=state))

    def stop(self, drain):
        self._loop.call_soon_threadsafe(self.worker.stop, drain)

    def http(self, name, address, **options):
        server = Server(lambda *_: response(name), address=(HOSTS[name], address[1]), **options)
        return self._stack.enter_context(closing(server))

    def pair(self, name, address):
        """A client's socket, and the one at which the version gets it."""
        with socket.create_server((HOSTS[name], address[1])) as listener:
            listener.settimeout(30)
            client = self._stack.enter_context(socket.create_connection(address))
            if address == self.tested:
                client.sendall(PREFACE)
            return client, self._stack.enter_context(listener.accept()[0])


@pytest.fixture
def relaying():
    with ExitStack() as stack:
        yield Relaying(stack)


def test_a_relayed_port_reaches_only_the_serving_version_and_gives_no_evidence(relaying):
    stable, candidate = (relaying.http(name, relaying.other) for name in HOSTS)
    status = status_of(relaying.version("v1"), relaying.version("v2"))
    relaying.publish(status)
    with closing(connect(relaying.other)) as client:
        answer = client.ask(post(next(units_in(status, CANDIDATE))))
    assert (answer.json, len(candidate.requests)) == ("v1", 0)
    assert not any("rampgate" in name for name in answer.headers | stable.requests[0].headers)
    relaying.stop(0)
    relaying.thread.join(60)
    assert not relaying.controller.requests_by_arm()


def test_bytes_pass_whole_both_ways_and_each_side_may_end_first(relaying):
    relaying.serve("v1")
    client, server = relaying.pair("v1", relaying.other)
    server.sendall(b"hello")
    assert read(client, 5) == b"hello"
    data = random.Random(1).randbytes(20 * 2**20)

    def send():
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)

    threading.Thread(target=send).start()
    received = hashlib.file_digest(server.makefile("rb"), "sha256").digest()
    server.sendall(received)
    server.shutdown(socket.SHUT_WR)
    assert client.makefile("rb").read() == hashlib.sha256(data).digest()
    eventually(lambda: not relaying.worker.stats().connections)


def test_a_slow_reader_slows_the_sender(relaying):
    relaying.serve("v1")
    for reverse in (False, True):
        sender = relaying.pair("v1", relaying.other)[reverse]
        sender.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                sender.sendall(bytes(2**20))


def test_a_failure_is_never_a_clean_end(relaying):
    for serving in (None, "v1"):
        if serving:
            relaying.serve(serving)
        with pytest.raises(ConnectionError), socket.create_connection(relaying.other) as client:
            client.recv(1)
    eventually(lambda: not relaying.worker.stats().connections)
    assert relaying.worker.stats().counters.failed_relays == 2


def test_an_http1_client_is_moved_to_a_new_version_between_requests(relaying):
    for name in HOSTS:
        relaying.http(name, relaying.other)
    relaying.serve("v1")
    with closing(connect(relaying.other)) as client:
        assert "connection" not in client.ask(post()).headers
        relaying.serve("v2")
        last = client.ask(post())
    assert (last.json, last.headers["connection"]) == ("v1", "close")
    with closing(connect(relaying.other)) as client:
        assert client.ask(post()).json == "v2"


@pytest.mark.parametrize("cause", ["a rollback", "a drain"])
@pytest.mark.parametrize("port", ["other", "tested"])
def test_an_http2_client_is_told_to_go_and_its_streams_finish(relaying, cause, port):
    relaying.serve("v2")
    client, server = relaying.pair("v2", getattr(relaying, port))
    server.sendall(SETTINGS)
    assert read(client, 9) == SETTINGS
    if port == "other":
        client.sendall(PREFACE)
    assert read(server, len(PREFACE)) == PREFACE
    if cause == "a drain":
        relaying.stop(60)
    else:
        relaying.serve("v1", rejected="v2")
    assert read(client, len(GOAWAY)) == GOAWAY
    server.sendall(frame(0, payload=b"late"))
    assert read(client, 13) == frame(0, payload=b"late")


def test_a_real_grpc_client_is_served_on_both_ports_and_keeps_its_stream(relaying, tmp_path):
    """etcd speaks gRPC, and its client is the reference one for Go."""
    urls = ",".join(f"http://{HOSTS['v1']}:{port}" for _, port in (relaying.tested, relaying.other))
    server = (f"--data-dir={tmp_path}", f"--listen-peer-urls=http://127.0.0.1:{free_port()}")
    clients = (f"--listen-client-urls={urls}", f"--advertise-client-urls={urls}")

    def etcdctl(address, *arguments):
        return program("etcdctl"), "--endpoints={}:{}".format(*address), *arguments

    def put(address, value):
        command = etcdctl(address, "put", "key", value)
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    relaying.serve("v1")
    with Process(program("etcd"), *server, *clients, "--unsafe-no-fsync"):
        eventually(lambda: put(relaying.tested, "first"))
        with Process(*etcdctl(relaying.other, "watch", "--rev=1", "key")) as watch:
            eventually(lambda: "first" in watch.output)
            relaying.serve("v2")
            assert put((HOSTS["v1"], relaying.other[1]), "second")
            eventually(lambda: "second" in watch.output)


def test_an_unknown_protocol_outlasts_a_promotion_but_not_a_rollback(relaying):
    relaying.serve("v1")
    client, server = relaying.pair("v1", relaying.other)
    relaying.serve("v2")
    client.sendall(b"ping")
    assert read(server, 4) == b"ping"
    relaying.serve("v2", rejected="v1")
    with pytest.raises(ConnectionError):
        client.recv(1)


def test_tls_on_the_port_under_test_is_relayed(relaying):
    authority = trustme.CA()
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("bot").configure_cert(theirs)
    authority.configure_trust(ours)
    relaying.http("v1", relaying.tested, tls=theirs)
    relaying.serve("v1")
    with ours.wrap_socket(socket.create_connection(relaying.tested), server_hostname="bot") as sock:
        sock.sendall(post())
        assert sock.recv(12) == b"HTTP/1.1 200"


def test_no_client_gets_round_the_changes_that_a_router_makes(relaying):
    server = relaying.http("v1", relaying.tested)
    relaying.serve("v1", body={"max_tokens": 10})
    with closing(connect(relaying.tested)) as client:
        assert client.ask(PREFACE).status in (400, 505)
    assert not server.peers


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    frames=st.lists(st.tuples(st.sampled_from("DHG"), st.binary(max_size=30)), max_size=8),
    cuts=st.lists(st.integers(0, 300), max_size=8),
    asked_at=st.integers(0, 8),
)
def test_goaway_stands_once_between_frames_however_the_bytes_arrive(frames, cuts, asked_at):
    forms = {
        "D": lambda payload: frame(0, payload=payload),
        "H": lambda payload: frame(1, 0, payload) + frame(9, 4, payload),
        "G": lambda payload: frame(7, payload=bytes(8)),
    }
    parts = [SETTINGS, *(forms[kind](payload) for kind, payload in frames)]
    whole = b"".join(parts)
    edges = [0, *sorted(cuts), len(whole) + 300]
    goodbye, passed = Http2Goodbye(), b""
    for index in range(len(edges) - 1):
        goodbye.wanted = index >= min(asked_at, len(cuts))
        passed += goodbye.added_to(whole[edges[index] : edges[index + 1]])
    kinds = "".join(kind for kind, _ in frames)
    places = range(1, kinds.find("G") + 2 if "G" in kinds else len(parts) + 1)
    allowed = [b"".join([*parts[:place], GOAWAY, *parts[place:]]) for place in places]
    assert passed in allowed + ([whole] if "G" in kinds else [])


async def test_worker_processes_serve_every_port():
    also, relayed = free_port(), free_port()
    with ExitStack() as stack:
        controller = stack.enter_context(closing(RecordingController()))
        tested, _ = (
            stack.enter_context(closing(Server(address=(HOSTS["v1"], port))))
            for port in (0, relayed)
        )
        ports = {"listen": ("127.0.0.1", 0), "also_listen": (also,), "relay": (relayed,)}
        supervisor = Supervisor(RouterSettings(key=KEY, controller=controller.url, **ports))
        serving = version("v1", f"http://{HOSTS['v1']}:{tested.port}")
        supervisor.publish(Status(state=State(key="key", declared="", serving=serving)))
        async with supervisor:
            for port, name in ((supervisor.address[1], "v1"), (also, "v1"), (relayed, None)):
                with closing(connect(("127.0.0.1", port))) as client:
                    answer = client.ask(post())
                assert (answer.status, answer.headers.get("x-rampgate-backend")) == (200, name)
