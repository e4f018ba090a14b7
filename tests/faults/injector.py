"""The faults, and the seeded order in which they come."""

import contextlib
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tests.faults.clients import idle_connections
from tests.faults.observations import Period
from tests.faults.processes import OPEN_FILES

SKEWS = (-420, -150, 150, 420)
PAST_THE_LEASE = 20
AT_ONCE = 4


@dataclass
class Fault:
    inject: Callable
    """Gives the context in which the fault lasts."""
    seconds: float
    family: str
    """Two of one family never come together."""


class FaultInjector:
    def __init__(self, installation, clients, application, periods, seed, say):
        self._periods = periods
        self._clients = clients
        self._application = application
        self._installation = installation
        self._say = say
        self._random = random.Random(seed)
        self._remaining = []

    @contextlib.contextmanager
    def period(self, what, target, *contexts):
        """It lasts from before they are entered until they have been left."""
        self._periods.append(period := Period(what, target, time.time()))
        self._say(f"  {target}: {what}")
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            yield
        period.ended = time.time()

    def killed(self, process):
        return self.period("killed", process.name, between(process.kill, process.start))

    def paused(self, process, name=None):
        stop, resume = (partial(process.signal, n) for n in (signal.SIGSTOP, signal.SIGCONT))
        return self.period("paused", name or process.name, between(stop, resume))

    def cut(self, processes, target, how):
        def set_all(state):
            for process in processes:
                process.links[target].set(state)

        names = " and ".join(process.name for process in processes)
        what = f"link to {target} {how}"
        return self.period(what, names, between(partial(set_all, how), partial(set_all, "open")))

    def skewed(self, process, seconds):
        """Nobody notices a wrong clock, so it stays wrong."""
        process.skew(seconds)
        return self.period(f"clock {seconds:+} s", process.name)

    def logs_stalled(self):
        logs = [process.log for process in self._installation.processes]
        stalls = (between(log.stall, log.resume) for log in logs)
        return self.period("stalled", "log readers", *stalls)

    def large_bodies(self, router):
        return self.period("large bodies", router.name, self._clients.large_bodies(router))

    def idle_connections(self, router):
        count = OPEN_FILES + 100
        return self.period(
            f"{count} idle connections", router.name, idle_connections(router, count)
        )

    def backfill(self, name):
        return self.period("backfill", "application", self._application.backfill(name))

    def database_killed(self):
        postgres = self._installation.postgres
        return self.period("killed", "PostgreSQL", between(postgres.kill, postgres.revive))

    def database_paused(self):
        return self.paused(self._installation.postgres, "PostgreSQL")

    def disk_full(self):
        postgres = self._installation.postgres
        return self.period(
            "disk full", "PostgreSQL", between(postgres.fill_disk, postgres.free_disk)
        )

    def api_killed(self):
        cluster = self._installation.cluster
        return self.period("killed", "API server", between(cluster.stop, cluster.start))

    def wrong_clocks(self):
        """From the start, one router and one controller are minutes off."""
        for processes in (self._installation.routers, self._installation.controllers):
            with self.skewed(self._random.choice(processes), self._random.choice(SKEWS)):
                pass

    def kill_a_router(self):
        """Not among other faults: its loss holds the run for a hundred times as many requests."""
        with self.killed(self._random.choice(self._installation.routers)):
            pass

    def run_rounds(self, rounds):
        """In each round several faults come at once, and each ends in its own time."""
        for _ in range(rounds):
            self._leader = self._installation.leader()
            chosen = self._choose()
            self._say(f"Faults, with {self._leader.name} leading")
            with ThreadPoolExecutor() as threads:
                list(threads.map(_inject, chosen))
            time.sleep(2)

    def _choose(self):
        if not self._remaining:
            self._remaining = list(self._all_faults())
            self._random.shuffle(self._remaining)
        chosen = [self._remaining.pop()]
        for fault in self._remaining[::-1]:
            if len(chosen) < AT_ONCE and all(fault.family != other.family for other in chosen):
                chosen.append(fault)
                self._remaining.remove(fault)
        return chosen

    def _follower(self):
        return next(
            process for process in self._installation.controllers if process is not self._leader
        )

    def _all_faults(self):
        installation = self._installation
        pick = self._random.choice

        def leader():
            return self._leader

        follower = self._follower

        def fault(family, inject, *arguments, seconds=None):
            def resolved():
                return inject(*(a() if callable(a) else a for a in arguments))

            return Fault(resolved, seconds or self._random.uniform(3, 12), family)

        yield fault("controller", self.killed, leader, seconds=pick((3, PAST_THE_LEASE)))
        yield fault("controller", self.paused, leader, seconds=PAST_THE_LEASE)
        yield fault("controller", pick((self.killed, self.paused)), follower)
        yield fault("router", self.paused, pick(installation.routers))
        yield fault("database", self.database_killed)
        yield fault("database", self.database_paused, seconds=14)
        yield fault("database", self.disk_full)
        yield fault("api", self.api_killed, seconds=1)
        yield fault("api", self.paused, installation.cluster, "API server")
        for how in ("refusing", "silent"):
            yield fault("router", self.cut, [pick(installation.routers)], "controllers", how)
            yield fault("api", self.cut, [pick(installation.routers)], "API server", how)
            yield fault("controller", self.cut, lambda: [leader()], "API server", how)
            yield fault("database", self.cut, installation.controllers, "PostgreSQL", how)
        yield fault("router", self.large_bodies, pick(installation.routers))
        yield fault("router", self.idle_connections, pick(installation.routers))
        yield fault("log", self.logs_stalled)
        yield fault("application", self.backfill, "drawn")
        yield fault("clock", self.skewed, pick(installation.routers), pick(SKEWS))
        yield fault("clock", self.skewed, leader, pick(SKEWS))


@contextlib.contextmanager
def between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


def _inject(fault):
    with fault.inject():
        time.sleep(fault.seconds)
