"""A team moves its live Deployment onto Rampgate, releases by single lines, and leaves.

The values of the team's Helm release stand for Git, and each `commit` is a `helm upgrade`.
"""

import difflib
import json
import time
from contextlib import contextmanager

from tests.e2e.on_cluster import installing
from tests.e2e.on_cluster.cluster import (
    HERE,
    PATIENCE,
    SYSTEM,
    Clients,
    Namespace,
    as_list,
    kubectl,
    say,
    wait_for,
)

TEAM = Namespace("rampgate-scenario")
RESTORED = Namespace("rampgate-scenario-restored")
CLIENTS = Clients(TEAM)
REPLICAS, HISTORY_LIMIT = 2, 3
REVISION = "rampgate.dev/revision"
MADE = "-l=rampgate.dev/rollout=bot"
SETTLING = 8
"""Seconds after which a change that starts a run would have."""


def commit(**values):
    """Gives the lines that it changes or adds."""
    before = TEAM.helm("get", "manifest", "bot")
    # The scenario also writes with kubectl, and so shares fields with Helm.
    upgrade = ("upgrade", "bot", HERE / "team", "--reuse-values", "--force-conflicts", "-f-")
    TEAM.helm(*upgrade, stdin=json.dumps(values))
    after = TEAM.helm("get", "manifest", "bot")
    difference = difflib.ndiff(before.splitlines(), after.splitlines())
    return [line for line in difference if line.startswith("+ ")]


def commit_one_line(**values):
    changed = commit(**values)
    assert len(changed) == 1, changed


def helm_revision_with(**values):
    """The latest in which Git held these values."""
    for entry in reversed(json.loads(TEAM.helm("history", "bot", "-o=json"))):
        shown = ("get", "values", "bot", "--all", f"--revision={entry['revision']}", "-o=json")
        held = json.loads(TEAM.helm(*shown))
        if held | values == held:
            return entry["revision"]
    raise AssertionError(f"no commit has {values}")


def revisions_of(kind, namespace=TEAM):
    return [each["metadata"]["labels"][REVISION] for each in namespace.items(kind, "-l", REVISION)]


def come_to_rest(replicas=REPLICAS):
    """Until there is nothing to clean up: only the serving revision has pods, few old ones are
    kept, and nothing is left of the others."""

    def is_tidy():
        assert revisions_of("pods") == [serving] * replicas
        kept = set(revisions_of("deployments"))
        assert len(kept - {serving, status["template"]["revision"]}) <= HISTORY_LIMIT, kept
        assert set(revisions_of("services")) == set(revisions_of("configmaps")) == kept
        return True

    status = TEAM.until(bake=None, Reconciling=False)
    serving = status["serving"]
    wait_for(is_tidy)
    for item in TEAM.items(
        "deploy/bot", "service/bot", "configmap/prompt", "--show-managed-fields"
    ):
        assert "rampgate" not in [each["manager"] for each in item["metadata"]["managedFields"]]
    CLIENTS.check()


@contextmanager
def release(**answer):
    """The block makes one change, which must be tried in one run and then serve everyone."""
    before = TEAM.status()
    yield
    TEAM.cli("wait", f"--timeout={PATIENCE}s")
    status = TEAM.status()
    assert (status["phase"], status["run"]) == ("Promoted", before["run"] + 1), status["message"]
    assert status["previous"] == before["serving"]
    CLIENTS.all_get(workload=status["serving"], routed=True, **answer)
    say(status["message"])


@contextmanager
def no_new_run():
    before = TEAM.status()
    yield
    time.sleep(SETTLING)
    after = TEAM.status()
    assert after["serving"] == before["serving"], after["message"]
    # After a revert within a minute, status shows the run before the reverted one again.
    assert after["run"] <= before["run"], after["message"]


@contextmanager
def surge_of_one(replicas=REPLICAS):
    with TEAM.counting_pods(REVISION) as counts:
        yield
        come_to_rest(replicas)
    say(f"There were at most {max(counts)} pods, for {replicas} replicas")
    assert max(counts) <= replicas + 1


def move_on(options):
    """Move a live Deployment and its Service onto Rampgate, in three commits."""
    kubectl("apply", "-f", HERE / "cluster_policy.yaml")
    TEAM.create()
    TEAM.helm("install", "bot", HERE / "team", f"--set=image={options.released_image}")
    TEAM.rolled_out("bot")
    CLIENTS.start(options.image, "9090")
    CLIENTS.all_get(workload="bot", routed=False)
    say("Adding the rollout")
    commit(rollout=True)
    TEAM.kubectl("wait", "--for=condition=Ready", "mr/bot", f"--timeout={PATIENCE}s")
    say("Changing the selector")
    commit_one_line(throughRouters=True)
    CLIENTS.all_get(workload=TEAM.status()["serving"], routed=True)
    say("Setting the template to 0")
    commit_one_line(templateReplicas=0)
    TEAM.rolled_out("bot")
    come_to_rest()
    assert TEAM.status()["run"] == 0


def set_image(options):
    """Release by `kubectl set image`."""
    before = CLIENTS.all_get()["image"]
    with release():
        TEAM.kubectl("set", "image", "deploy/bot", f"main={options.image}")
    assert CLIENTS.all_get()["image"] != before
    with no_new_run():
        commit_one_line(image=options.image)
        commit_one_line(maxSurge=1)
    come_to_rest()


def edit_config_map(options):
    """Release by an edit of a ConfigMap, with one pod to spare."""
    with surge_of_one():
        with release(prompt="Be kind."):
            TEAM.kubectl("patch", "configmap/prompt", '-p={"data":{"text":"Be kind."}}')
        with no_new_run():
            commit_one_line(prompt="Be kind.")


def helm_upgrade(options):
    """Release by `helm upgrade`, while an autoscaler adds a pod."""

    def autoscale(replicas):
        target = {"apiVersion": "rampgate.dev/v1alpha1", "kind": "ModelRollout", "name": "bot"}
        # Its bounds move it, since a cluster for tests may have no metrics.
        spec = {"scaleTargetRef": target, "minReplicas": replicas, "maxReplicas": replicas}
        body = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
        TEAM.kubectl("apply", "-f-", stdin=json.dumps(body | {"metadata": {"name": "bot"}}))
        wait_for(lambda: TEAM.get("mr/bot")["spec"]["replicas"] == replicas)

    with surge_of_one(REPLICAS + 1), release(weights="second"):
        commit_one_line(weights="second")
        wait_for(lambda: "second" in [answer["weights"] for answer in CLIENTS.answers()])
        TEAM.cli("pause")
        autoscale(REPLICAS + 1)
        wait_for(lambda: len(revisions_of("pods")) == REPLICAS + 2)
        assert TEAM.status()["phase"] == "Holding"
        TEAM.cli("resume")
    autoscale(REPLICAS)
    TEAM.kubectl("delete", "hpa/bot")
    come_to_rest()


def push_bad_release(**values):
    """Gives the status with which it was kept out."""
    before = TEAM.status()
    with surge_of_one():
        commit_one_line(**values)
        TEAM.cli("wait", f"--timeout={PATIENCE}s", status=1)
        status = TEAM.until(Stalled=True, serving=before["serving"])
        assert status["run"] > before["run"]
        say(status["message"])
        CLIENTS.all_get(workload=before["serving"])
    return status


def crash_loop(options):
    """Push a version that cannot start, and revert it."""
    message = push_bad_release(weights="corrupt")["message"]
    assert "CrashLoopBackOff" in message or "exit" in message, message
    with no_new_run():
        TEAM.helm("rollback", "bot", "--force-conflicts")
    TEAM.until(Ready=True, Stalled=False)


def rare_failure(options):
    """Push a version that fails 3% of requests."""
    assert "own faults" not in CLIENTS.result()["counts"]
    assert push_bad_release(failureRate=0.03)["phase"] == "RolledBack"
    assert CLIENTS.result()["counts"]["own faults"]


def backup():
    """The namespace's objects as a backup tool restores them: with no status, uid or address."""
    kinds = "configmaps,serviceaccounts,roles,rolebindings,services,deployments,pdb,modelrollouts"
    for item in TEAM.items(kinds):
        metadata = item["metadata"]
        if metadata["name"] not in ("default", "kube-root-ca.crt"):
            item.pop("status", None)
            for field in ("clusterIP", "clusterIPs"):
                item.get("spec", {}).pop(field, None)
            kept = ("name", "labels", "annotations", "finalizers")
            yield item | {"metadata": {name: metadata[name] for name in kept if name in metadata}}


def restore(options):
    """Restore the namespace without status, while Git still asks for the version that failed."""
    serving, faults = TEAM.status()["serving"], CLIENTS.result()["counts"]["own faults"]
    objects = list(backup())
    say("In place, under load")
    controllers = SYSTEM.get("deploy/rampgate-controller")["spec"]["replicas"]
    SYSTEM.kubectl("scale", "deploy/rampgate-controller", "--replicas=0")
    wait_for(lambda: not SYSTEM.items("pods"))
    TEAM.kubectl("patch", "mr/bot", "--type=merge", '-p={"metadata":{"finalizers":null}}')
    TEAM.kubectl("delete", "mr/bot")
    TEAM.kubectl("create", "-f-", stdin=json.dumps(objects[-1]))
    assert TEAM.status() == {"observedGeneration": -1}
    SYSTEM.kubectl("scale", "deploy/rampgate-controller", f"--replicas={controllers}")
    TEAM.until(serving=serving, Stalled=True)

    say("Into an empty namespace, of which the database knows nothing")
    kubectl("create", "namespace", RESTORED.name)
    RESTORED.kubectl("create", "-f-", stdin=as_list(*objects).replace(TEAM.name, RESTORED.name))
    RESTORED.until(serving=serving, Stalled=True)
    RESTORED.rolled_out("bot-rampgate")
    CLIENTS.all_get(RESTORED, workload=serving, routed=True)
    assert set(revisions_of("pods", RESTORED)) == {serving}
    RESTORED.delete()
    come_to_rest()
    assert CLIENTS.result()["counts"]["own faults"] == faults


def helm_rollback(options):
    """`helm rollback` to the version that serves, and then to the one before it."""
    with no_new_run():
        good = helm_revision_with(weights="second", failureRate=0)
        TEAM.helm("rollback", "bot", good, "--force-conflicts")
    before = TEAM.until(Ready=True, Stalled=False)
    with surge_of_one():
        TEAM.helm("rollback", "bot", helm_revision_with(weights="first"), "--force-conflicts")
        TEAM.until(serving=before["previous"], run=before["run"], Ready=True)
        CLIENTS.all_get(weights="first", prompt="Be kind.", routed=True)


def apply_again(options):
    """Apply everything again, client-side and server-side."""

    def pods():
        return {pod["metadata"]["uid"] for pod in (*TEAM.items("pods"), *SYSTEM.items("pods"))}

    before = pods()
    with no_new_run():
        for how in ((), ("--server-side",)):
            TEAM.kubectl("apply", *how, "-f-", stdin=TEAM.helm("get", "manifest", "bot"))
            kubectl("apply", *how, "-f", HERE / "cluster_policy.yaml")
        assert not commit()
        installing.helm_upgrade(options)
    assert pods() == before
    TEAM.until(Ready=True)
    come_to_rest()


def leave(options):
    """Leave by the three commits in reverse, and uninstall."""
    served = CLIENTS.all_get() | {"workload": "bot", "routed": False}
    assert "selector" in TEAM.cli("eject")
    commit_one_line(templateReplicas=REPLICAS)
    TEAM.rolled_out("bot")
    commit_one_line(throughRouters=False)
    commit(rollout=False)
    wait_for(lambda: not TEAM.items("pods,modelrollouts", "-l=!app"))
    assert len(TEAM.items("deployments", MADE)) == 1
    TEAM.kubectl("delete", "deployments,services,configmaps", MADE)
    installing.uninstall()
    TEAM.rolled_out("bot")
    CLIENTS.all_get(**served)
    CLIENTS.stop()
