"""The processes of a fault run. Each can be killed, frozen, and given a wrong clock."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx

from tests.support.cluster import ControlPlane
from tests.support.postgres import Postgres
from tests.support.processes import RAMPGATE, Process, eventually


def faketime():
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def missing_requirement():
    """What keeps this machine from a fault run, if anything."""
    if not faketime():
        return "needs Debian's libfaketime"
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        return "needs root, to mount a small disk in a mount namespace of its own"
    return None


class RampgateProcess:
    """A controller or a router, with its children, as a container would hold them."""

    def __init__(self, name, folder, arguments, health, links, port):
        self.name = name
        self.links = links
        self.port = port
        self.ready = False
        self._arguments = arguments
        self._health = f"http://127.0.0.1:{health}/readyz"
        self._clock = folder / f"{name}.clock"
        self._log = folder / f"{name}.log"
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
            "WEBHOOK_SECRET": "only for this run",
        }
        self._process = Process(RAMPGATE, *self._arguments, env=environment)

    def health(self):
        assert self._process.popen.poll() is None, self._process.output[-3000:]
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
            with self._log.open("a") as log:
                log.write(f"{self._process.output}killed at {time.strftime('%T')}\n")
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
