"""The processes of a fault run. Each can be killed, frozen, and given a wrong clock."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import httpx

from tests.faults.workers import Workers
from tests.support.cluster import ControlPlane
from tests.support.postgres import Postgres
from tests.support.processes import RAMPGATE, Process, eventually
from tests.support.programs import program

OPEN_FILES = 1024


def faketime():
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def missing_requirement():
    """What keeps this machine from a fault run, if anything."""
    if not faketime():
        return "needs Debian's libfaketime"
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        return "needs root, to mount a small disk in a mount namespace of its own"
    return None


class LogReader(Workers):
    """Copies a pipe to a file, as a container runtime does, unless it is stalled."""

    def __init__(self, file):
        self.pipe = file.with_suffix(".pipe")
        os.mkfifo(self.pipe)
        self._descriptor = os.open(self.pipe, os.O_RDWR | os.O_NONBLOCK)
        self._file = file
        self._file.touch()
        self._reading = threading.Lock()
        super().__init__([self._copy], 0.2)

    @property
    def text(self):
        return self._file.read_text(errors="replace")

    def note(self, text):
        with self._file.open("a") as file:
            file.write(text)

    def stall(self):
        """The pipe is filled, so that the very next line finds no room."""
        self._reading.acquire()
        for size in (4096, 1):
            with contextlib.suppress(BlockingIOError):
                while os.write(self._descriptor, bytes(size)):
                    pass

    def resume(self):
        self._reading.release()

    def _copy(self):
        with self._reading, contextlib.suppress(BlockingIOError):
            while data := os.read(self._descriptor, 2**16):
                self.note(data.replace(b"\0", b"").decode(errors="replace"))


class RampgateProcess:
    """A controller or a router, with its children, as a container would hold them."""

    def __init__(self, name, folder, environment, arguments, health, links, port):
        self.name = name
        self.links = links
        self.port = port
        self.ready = False
        self.log = LogReader(folder / f"{name}.log")
        self._arguments = arguments
        self._health = f"http://127.0.0.1:{health}/readyz"
        self._clock = folder / f"{name}.clock"
        self._environment = environment
        self._process = None
        self.skew(0)

    def skew(self, seconds):
        """Step its wall clock, now and for its later lives."""
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{seconds:+}\n")
        draft.replace(self._clock)

    def launch(self):
        environment = {
            "LD_PRELOAD": str(faketime()),
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # It makes Python's threads starve each other.
        }
        shell = ("sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@" >"$0" 2>&1', self.log.pipe)
        command = (*shell, RAMPGATE, *self._arguments)
        self._process = Process(*command, env=environment | self._environment)

    def health(self):
        assert self._process.popen.poll() is None, self.log.text[-3000:]
        return httpx.get(self._health, verify=False).status_code

    def await_ready(self):
        self.ready = eventually(lambda: self.health() == 200, timeout=120, interval=0.2)

    def start(self):
        self.launch()
        self.await_ready()

    def signal(self, number):
        self.ready = number == signal.SIGCONT
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process:
            self.signal(signal.SIGKILL)
            self._process.popen.wait()
            self.log.note(f"killed at {time.strftime('%T')}\n")
            self._process = None


class ApiServer(ControlPlane):
    def signal(self, number):
        self._server.popen.send_signal(number)


class SmallPostgres(Postgres):
    """On a disk of its own, which only this mount namespace sees."""

    def __enter__(self):
        owner = f"uid={self._as_user['user']},gid={self._as_user['group']}"
        options = f"size=256m,mode=700,{owner}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", self._folder], check=True)
        return super().__enter__()

    def fill_disk(self):
        assert os.path.ismount(self._folder)
        with contextlib.suppress(OSError), (self._folder / "ballast").open("wb", 0) as ballast:
            while ballast.write(bytes(2**20)):
                pass

    def free_disk(self):
        (self._folder / "ballast").unlink()
        self.revive()

    def dump(self, url):
        command = [program("pg_dump"), "--format=custom", url]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    def restore(self, url, dump):
        name = url.rpartition("/")[2]
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")
        self.execute(f"CREATE DATABASE {name}")
        subprocess.run([program("pg_restore"), "--dbname", url], input=dump, check=True)

    def kill(self):
        self.signal(signal.SIGSTOP)  # Or it could start a child that the next signal misses.
        self.signal(signal.SIGKILL)
        self._process.popen.wait()

    def revive(self):
        """As a supervisor would. A full disk can make the server stop."""

        def answers():
            if self._process.popen.poll() is not None:
                self.start()
            return self.execute("SELECT 1")

        eventually(answers, timeout=150, interval=0.3)

    def stop(self):
        if self._process:
            self.signal(signal.SIGCONT)
        super().stop()
        subprocess.run(["umount", "--lazy", self._folder], check=True)
