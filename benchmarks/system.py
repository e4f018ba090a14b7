"""All of `rampgate run` together: its CPU beside Traefik's, how soon it reacts, and a soak.

    python -m benchmarks.system [cpu] [reaction] [soak]

It needs Linux, wrk and nginx. With no row named, it leaves out the soak, which takes 20 minutes.
"""

import http.client
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path

from benchmarks.router import Bench
from benchmarks.router_proxies import Job, Running, traefik
from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually
from tests.support.standalone import Standalone

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [
        {"name": "errors", "errors": {}, "margin": "0.5pp"},
        {"name": "latency", "latency": {}, "margin": "50%", "action": "warn"},
    ],
    "stages": [{"canary": {"percent": 50, "duration": "1d"}}],
}
REACTIONS = 30
SOAK_MINUTES = 20


@contextmanager
def whole(folder, policy, stable, candidate):
    rollout = {
        "stable": {"name": "v1", "url": f"http://127.0.0.1:{stable}"},
        "candidate": {"name": "v2", "url": f"http://127.0.0.1:{candidate}"},
    }
    run = Standalone(Path(tempfile.mkdtemp(dir=folder)), policy, rollout).__enter__()
    try:
        yield run, Running(int(run.router.rpartition(":")[2]), run.process.pid)
    finally:
        with redirect_stdout(None):  # Its log.
            run.__exit__()


def stored(run):
    errors = run.metric("errors")
    return sum(errors[arm].get("requests", 0) for arm in ("control", "candidate"))


def cpu(bench):
    with (
        whole(bench.folder, POLICY, bench.fast, bench.other) as (run, ours),
        traefik(Job(bench.fast, bench.other), bench.folder) as theirs,
    ):
        eventually(lambda: bench.wrk(ours.port, 1024, 8) and run.status()["stage"]["percent"])
        time.sleep(6)
        before = stored(run)

        def cost(proxy):
            start = proxy.cpu()
            made = bench.wrk(proxy.port, 1024, 32)[0]
            time.sleep(1)  # Until the last batch is stored and looked at.
            proxy.made += made
            return [(proxy.cpu() - start) / made * 1e6]

        costs = bench.medians({"rampgate": ours, "traefik": theirs}, cost)
        eventually(lambda: stored(run) >= before + ours.made)
    [own], [peer] = costs.values()
    figures = f"{own:.1f} µs, Traefik {peer:.1f} µs, {own / peer:.2f}x"
    print(f"CPU per 1 KB request, evidence stored: {figures}")


def reaction(bench):
    """The candidate fails every request, so a dozen settle the matter within milliseconds. The
    time runs from the first of them, which can only overstate it, to the candidate's last."""
    policy = POLICY | {"guardrails": POLICY["guardrails"][:1]}
    calls, times = [], []
    users = itertools.count()
    with (
        ModelServer(lambda _: calls.append(time.perf_counter()) or Reply(status=500)) as model,
        whole(bench.folder, policy, bench.fast, model.server_port) as (run, proxy),
        closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as connection,
    ):
        for number in range(1, REACTIONS + 1):
            run.until(run=number)
            time.sleep(1 + number % 7 / 10)  # At any point between two batches or looks.
            calls.clear()
            deadline = time.perf_counter() + 30
            while not calls or time.perf_counter() - calls[-1] < 0.5:
                connection.request("POST", "/1024", "{}", {"x-user-id": str(next(users))})
                connection.getresponse().read()
                assert time.perf_counter() < deadline, run.status()
            run.until(phase="RolledBack")
            times.append(calls[-1] - calls[0])
            run.client.post(f"{run.api}/commands", json={"retry": {"run": number}})
    middle, worst = statistics.median(times), max(times)
    print(f"From the first failure to the last request: {middle:.2f} s, and {worst:.2f} s at worst")


def soak(bench):
    """Every request is a new user's, so that any memory kept for a user shows."""
    script = bench.folder / "soak.lua"
    text = (bench.folder / "1024.lua").read_text()
    script.write_text(
        text.replace("math.random(100000)", 'os.time() .. "-" .. math.random(1e9)')
        + "\ndelay = function() return 8 end"
    )
    refusals = {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}
    policy = POLICY | {"guardrails": [*POLICY["guardrails"], refusals]}
    with whole(bench.folder, policy, bench.fast, bench.other) as (run, proxy):
        made = 0
        for minute in range(2, SOAK_MINUTES + 1, 2):
            command = ["wrk", "-t1", "-c8", "-d120s", "-s", script, run.router]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            requests, errors = map(int, re.search("result(.*)", output)[1].split()[:2])
            made += requests
            print(
                f"{minute:3} min: {proxy.memory():.0f} MB, {made:,} requests, {errors} failed",
                flush=True,
            )


ROWS = {"cpu": cpu, "reaction": reaction, "soak": soak}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bench = Bench(Path(folder), 5, 3, stack)
        for name in sys.argv[1:] or ("cpu", "reaction"):
            ROWS[name](bench)
