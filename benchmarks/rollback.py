"""How soon a rollback ends candidate traffic, with the controller killed and PostgreSQL stopped.

    python -m benchmarks.rollback [ROUNDS]

Two routers follow a real API server. A client of each asks without pause for a user of the
candidate's. The time runs from the API server's answer to the patch until both have been answered
by stable. Between rounds the command is taken out of status again, which no controller would do.
"""

import contextlib
import http.client
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.cluster import ControlPlane
from tests.support.postgres import Postgres
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, ControllerProcess, RouterProcess, Tenant

COMMAND_ROUNDS = 15


def moment_of(backend, router, user):
    """When the router first answers the user from this backend."""
    with contextlib.closing(http.client.HTTPConnection(router.url[7:], timeout=30)) as connection:
        deadline = time.perf_counter() + 30
        while time.perf_counter() < deadline:
            connection.request("POST", "/predict", "{}", {"x-user-id": str(user)})
            answer = connection.getresponse()
            answer.read()
            if answer.getheader("x-rampgate-backend") == backend:
                return time.perf_counter()
    raise TimeoutError(f"{backend} did not answer")


def rounds(count, tenant, routers, user, roll_back):
    """For each: the seconds that `roll_back` took, and from its end to the last router's change."""
    results = []
    with ThreadPoolExecutor(len(routers)) as pool:
        for _ in range(count):
            tenant.command(rollback=None)
            for router in routers:
                moment_of("v2", router, user)
            changes = [pool.submit(moment_of, "v1", router, user) for router in routers]
            began = time.perf_counter()
            roll_back()
            answered = time.perf_counter()
            results.append((answered - began, max(c.result() for c in changes) - answered))
    return zip(*results, strict=True)


def time_command(name, command):
    times, cpu = [], []
    for _ in range(COMMAND_ROUNDS):
        began, used = time.perf_counter(), sum(os.times()[2:4])
        command()
        times.append(time.perf_counter() - began)
        cpu.append(sum(os.times()[2:4]) - used)
    show(f"`{name}`, start to exit", times)
    show(f"`{name}`, CPU time", cpu)


def show(what, seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    figures = f"p50 {cuts[49] * 1000:6.1f} ms   p99 {cuts[98] * 1000:6.1f} ms"
    print(f"{what:<52} {figures}   ({len(seconds)} rounds)")


def main(count, folder, stack):
    tenant = Tenant(stack.enter_context(ControlPlane(folder)), stack)
    tenant.cluster.install()
    postgres = stack.enter_context(Postgres())
    controller = ControllerProcess(tenant.cluster, postgres.database(), "--external-routers")
    stack.enter_context(controller)
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    routers = [stack.enter_context(RouterProcess(tenant, controller.url, folder)) for _ in range(2)]
    user = eventually(lambda: "v2" in (arms := routers[0].arms()) and arms).index("v2")
    controller.process.kill()
    postgres.stop()

    patch, spread = rounds(count, tenant, routers, user, lambda: tenant.command(rollback={}))
    show("The status patch", patch)
    show("From its answer until both routers serve stable", spread)

    def plugin():
        done = tenant.cli("rollback", NAME, "--reason=a drill")
        assert done.returncode == 0, done.stderr

    plain = ("patch", f"mr/{NAME}", "--subresource=status", "--type=merge")
    plain += ('-p={"status":{"commands":{"rollback":{}}}}',)
    time_command("kubectl patch", lambda: tenant.kubectl(*plain))
    time_command("rampgate rollback", plugin)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as resources:
        main(int(sys.argv[1]) if sys.argv[1:] else 300, Path(temporary), resources)
        with contextlib.redirect_stdout(None):  # The processes' logs.
            resources.close()
