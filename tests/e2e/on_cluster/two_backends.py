"""A rollout with `stable` and `candidate`, which begins under the first release."""

import json
import os
import sys

from tests.e2e.on_cluster import installing
from tests.e2e.on_cluster.cluster import (
    HERE,
    PATIENCE,
    SYSTEM,
    Clients,
    Namespace,
    run,
    say,
    wait_for,
)
from tests.released.release import released_source

TEAM = Namespace("rampgate-scenario-released")
CLIENTS = Clients(TEAM)
KEY = "not-a-real-key"
ROUTERS = "-l=app.kubernetes.io/component=router"
CANDIDATE = {
    "name": "v2",
    "service": {"name": "bot-v2", "port": 8000},
    "workload": {"name": "bot-v2", "replicas": 2},
    "headers": {"x-api-key": {"secret": {"name": "bot-v2", "key": "key"}}},
}
SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "bot"},
    "spec": {"selector": {"app": "bot-v1"}, "ports": [{"port": 80, "targetPort": 8000}]},
}


def first_release(options):
    """Install the first release, adopt a Service with it, and begin a run."""
    installing.install_first_release(options)
    TEAM.create()
    TEAM.kubectl("create", "secret", "generic", "bot-v2", f"--from-literal=key={KEY}")
    TEAM.start("bot-v1", options.image, 2, "model", WEIGHTS="v1")
    TEAM.start("bot-v2", options.image, 0, "model", WEIGHTS="v2", KEY=KEY)
    TEAM.kubectl("apply", "-f-", stdin=json.dumps(SERVICE))
    TEAM.kubectl("expose", "deploy/bot-v2", "--port=8000")
    CLIENTS.start(options.image)
    TEAM.kubectl("apply", "-f", HERE / "two_backends.yaml")
    adopt = (sys.executable, "-P", "-m", "rampgate", "adopt", "bot", "-n", TEAM.name)
    run(*adopt, env=os.environ | {"PYTHONPATH": str(released_source())})
    CLIENTS.all_get(weights="v1", routed=True)
    say("A candidate that needs a Secret, and has no pods yet")
    candidate = json.dumps({"spec": {"candidate": CANDIDATE}})
    TEAM.kubectl("patch", "mr/bot", "--type=merge", "-p", candidate)
    TEAM.until(reason="AwaitingApproval")
    CLIENTS.check()


def upgrade(options):
    """Upgrade with Helm in the middle of that run, disturb it, and finish it."""

    def position():
        run = TEAM.status()["state"]["run"]
        place = [run[name] for name in ("id", "salt", "stage", "share", "enteredAt")]
        return place, [answer["weights"] for answer in CLIENTS.answers()]

    def router_images():
        return {pod["spec"]["containers"][0]["image"] for pod in TEAM.items("pods", ROUTERS)}

    before = position()
    assert set(before[1]) == {"v1", "v2"}
    assert router_images() == {options.released_image}
    installing.helm_upgrade(options, "--take-ownership", "--server-side=false")
    wait_for(lambda: router_images() == {options.image})
    TEAM.rolled_out("bot-rampgate")
    assert position() == before
    CLIENTS.check()

    say("Deleting a router, and then the leader")
    TEAM.kubectl("delete", "pod", TEAM.items("pods", ROUTERS)[0]["metadata"]["name"])
    leader = SYSTEM.get("lease/rampgate")["spec"]["holderIdentity"].split("_")[0]
    SYSTEM.kubectl("delete", "pod", leader, "--grace-period=1")
    SYSTEM.rolled_out("rampgate-controller")
    TEAM.rolled_out("bot-rampgate")
    assert position() == before

    say("Approving, and rolling back")
    TEAM.until(reason="AwaitingApproval")
    TEAM.cli("approve")
    TEAM.kubectl("wait", "--for=condition=Promoted", "mr/bot", f"--timeout={PATIENCE}s")
    CLIENTS.all_get(weights="v2", routed=True)
    TEAM.cli("rollback", "--reason=a drill")
    TEAM.until(phase="RolledBack", serving="v1")
    CLIENTS.all_get(weights="v1", routed=True)
    assert "a drill" in TEAM.cli("history")
    CLIENTS.check()


def eject(options):
    """Apply the adopted Service again, eject, adopt, and delete the rollout and Rampgate."""
    for how in ((), ("--server-side", "--force-conflicts")):
        TEAM.kubectl("apply", *how, "-f-", stdin=json.dumps(SERVICE))
        CLIENTS.all_get(weights="v1", routed=True)
        CLIENTS.check()
    say("Ejecting")
    TEAM.cli("eject")
    wait_for(lambda: not TEAM.items("pods", ROUTERS))
    CLIENTS.all_get(weights="v1", routed=False)
    say("Adopting again, and promoting the version that only routers can call")
    TEAM.cli("adopt")
    TEAM.cli("retry")
    wait_for(lambda: "v2" in [answer["weights"] for answer in CLIENTS.answers()])
    TEAM.cli("promote", "--force", "--reason=a drill")
    TEAM.until(phase="Promoted")
    say("Deleting the rollout, and uninstalling")
    TEAM.kubectl("delete", "mr/bot", f"--timeout={PATIENCE}s")
    installing.uninstall()
    TEAM.rolled_out("bot-rampgate")
    CLIENTS.all_get(weights="v2", routed=True)
    CLIENTS.stop()
    TEAM.delete()
