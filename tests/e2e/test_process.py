"""The program in a hard place: few descriptors, a log that nobody reads, signals, and IPv6."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest

from rampgate.listeners import listen
from tests.support.network_namespace import own_network
from tests.support.processes import eventually, free_port
from tests.support.sockets import STREAM, Server, chunk, connect, post, response
from tests.support.standalone import NAME, resources

RAMPGATE = (sys.executable, "-m", "rampgate")
POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "5pp"}],
    "stages": [{"shadow": {"percent": 100, "duration": "1h"}}, {"canary": {"percent": 50}}],
}


@contextlib.contextmanager
def started(*command, **options):
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Run:
    """`rampgate run` in a shadow stage, with a say in how its process is set up."""

    def __init__(self, folder):
        self.stable, self.candidate = Server(), Server()
        for server in (self.stable, self.candidate):
            server.always(response({"score": 1}))
        self.folder = folder
        self.address = ("127.0.0.1", free_port())
        self.admin = f"127.0.0.1:{free_port()}"
        backends = {
            "stable": {"name": "v1", "url": self.stable.url},
            "candidate": {"name": "v2", "url": self.candidate.url},
        }
        (folder / "rollout.yaml").write_text(resources(POLICY, backends))

    def start(self, **options):
        addresses = ("--listen", "{}:{}".format(*self.address), "--admin", self.admin)
        command = (*RAMPGATE, "run", "-f", "rollout.yaml", *addresses)
        return started(*command, cwd=self.folder, **options)

    def ask(self):
        with contextlib.closing(connect(self.address)) as client:
            return client.ask(post()).status

    def until_mirroring(self):
        eventually(lambda: self.ask() == 200 and self.candidate.requests)

    def status(self):
        return httpx.get(f"http://{self.admin}/v1/rollouts/default/{NAME}", verify=False).json()


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path)
    yield run
    run.stable.close()
    run.candidate.close()


def test_with_few_descriptors_a_hung_shadow_and_idle_clients_cost_no_live_request(run):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with run.start(preexec_fn=few_files), contextlib.ExitStack() as stack:
        run.until_mirroring()
        run.candidate.hang()
        assert {run.ask() for _ in range(300)} == {200}
        assert len(run.candidate.requests) > 100
        for _ in range(300):
            stack.enter_context(socket.create_connection(run.address))

        together = threading.Barrier(60)
        run.stable.respond = lambda *_: together.wait(20) >= 0 and response({"score": 1})
        clients = []
        for _ in range(60):
            clients.append(stack.enter_context(contextlib.closing(connect(run.address))))
            clients[-1].send(post())
        assert [client.read().status for client in clients] == [200] * 60


def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n")
    os.set_blocking(writer, True)
    return open(reader, "rb"), open(writer, "wb")


@pytest.mark.parametrize("log", ["blocked", "reader gone", "disk full", "all closed"])
def test_it_serves_and_stops_whatever_becomes_of_its_log(run, log):
    reader, writer = full_pipe()
    with reader, writer, open("/dev/full", "wb") as full:
        options = {"stderr": full if log == "disk full" else writer}
        if log == "reader gone":
            reader.close()
        if log == "all closed":
            options = {"preexec_fn": lambda: os.closerange(0, 3)}
        with run.start(**options) as process:
            run.until_mirroring()
            assert run.status()["phase"] == "Progressing"
            process.terminate()
            assert process.wait(60) == 0


FLOOD = """
import logging, sys, threading, warnings
from rampgate import logs
logs.configure()
warnings.warn("a warning")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join()
for number in range(20_000):
    logging.getLogger("uvicorn.error").error("flood %s", "x" * 100)
print(logs.dropped_lines(), flush=True)
sys.stdin.read()
"""


def test_lines_wait_within_a_bound_and_the_rest_are_counted():
    reader, writer = full_pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with reader, started(sys.executable, "-c", FLOOD, **pipes) as process:
        writer.close()
        with process.stdout, process.stdin:
            dropped = int(process.stdout.readline())
            lines = []
            while sum(b"flood" in line for line in lines[-1:]) == 0:
                lines.append(reader.readline())
            lines += [reader.readline() for _ in range(20_000 - dropped - 1)]
        text = b"".join(lines) + reader.read()
    assert text.count(b"flood") == 20_000 - dropped
    assert len(text.strip()) < 1.01 * 2**20
    assert b"ZeroDivisionError" in text
    records = [json.loads(line) for line in text.splitlines() if line.startswith(b"{")]
    assert "a warning" in records[0]["message"]
    assert sum(record.get("lines", 0) for record in records) == dropped


def test_ctrl_c_at_any_point_of_the_start_prints_no_traceback(run):
    """Python's own start, before any of Rampgate runs, is left out."""
    began = time.monotonic()
    with run.start():
        run.until_mirroring()
    whole = time.monotonic() - began
    for part in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9):
        with run.start(stderr=subprocess.PIPE, text=True) as process:
            time.sleep(max(part * whole, 0.2))
            os.killpg(process.pid, signal.SIGINT)
            log = process.communicate(timeout=60)[1]
        assert "Traceback" not in log
        assert process.returncode in (0, 130, -signal.SIGINT), log


def test_a_containers_first_process_stops_when_it_is_told_to_as_it_starts():
    first = ("unshare", "--pid", "--fork", "--kill-child")
    if not shutil.which("unshare") or subprocess.run([*first, "true"]).returncode:
        pytest.skip("needs the right to make a PID namespace")
    command = (*first, *RAMPGATE, "validate", "-f", "-")  # It waits for input, and never serves.
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
        child = os.pidfd_open(int(eventually(children.read_text)))

        def has_stopped():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(child, signal.SIGTERM)
            return parent.poll() is not None

        eventually(has_stopped, interval=0.5)
        os.close(child)
    assert parent.returncode == 128 + signal.SIGTERM


def open_stream(run, seconds):
    def stream(peer, request):
        peer.send(STREAM)
        for _ in range(seconds):
            peer.send(chunk(b"."))
            time.sleep(1)
        return chunk(b"")

    run.until_mirroring()
    run.stable.respond = stream
    client = connect(run.address)
    client.send(post())
    return client, client.begin()


@pytest.mark.slow
def test_sigterm_does_not_cut_a_stream_of_45_seconds(run):
    with run.start() as process:
        client, answer = open_stream(run, 45)
        process.terminate()
        with contextlib.closing(client):
            assert client.finish(answer).body == b"." * 45
        assert process.wait(60) == 0


def test_a_second_ctrl_c_does_not_wait_for_the_drain(run):
    with run.start() as process:
        client, _ = open_stream(run, 100)
        with contextlib.closing(client):
            eventually(lambda: process.send_signal(signal.SIGINT) or process.poll(), 30, 0.5)


def test_a_port_on_every_address_takes_both_families():
    with own_network(), listen(("::", 0)) as listener:
        port = listener.getsockname()[1]
        for host in ("::1", "127.0.0.1"):
            socket.create_connection((host, port)).close()


def test_it_routes_over_ipv6_and_names_ipv4_clients_plainly(tmp_path):
    with own_network(), listen(("::1", 0)) as listener:
        run = Run(tmp_path)
        run.stable.close()
        run.stable._listener = listener
        threading.Thread(target=run.stable._accept, daemon=True).start()
        file = tmp_path / "rollout.yaml"
        over_ipv6 = f"http://[::1]:{listener.getsockname()[1]}"
        file.write_text(file.read_text().replace(run.stable.url, over_ipv6))
        run.address, run.admin = ("[::]", 8080), "[::1]:8081"
        with run.start(), contextlib.closing(run.stable), contextlib.closing(run.candidate):
            for host in ("::1", "127.0.0.1"):
                run.address = (host, 8080)
                run.until_mirroring()
                assert run.stable.requests[-1].headers["x-forwarded-for"] == host
            eventually(lambda: run.status()["metrics"])
