"""A rollout's whole life on a cluster that runs pods, under load, with no failed request.

    python -m tests.e2e.on_cluster --image rampgate:0.1.0 [--database URL]

It uses kubectl's current context, where the image must be loaded. It installs Rampgate and
removes it again, so it refuses a cluster that already has it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tests.support.processes import eventually, rampgate

FILES = Path(__file__).with_name("on_cluster_files")
MANIFESTS = Path(__file__).parents[2] / "manifests"
SYSTEM, NAMESPACE = "rampgate-system", "rampgate-scenario"
PATIENCE = 420
KEY = "not-a-real-key"
CANDIDATE = {
    "name": "v2",
    "service": {"name": "bot-v2", "port": 8000},
    "workload": {"name": "bot-v2", "replicas": 2},
    "headers": {"x-api-key": {"secret": {"name": "bot-v2", "key": "key"}}},
}
BEGAN = time.monotonic()


def step(text):
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {text}", flush=True)


def kubectl(*arguments, namespace=NAMESPACE, stdin=None, check=True):
    command = ["kubectl", *(("-n", namespace) if namespace else ()), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert not (check and done.returncode), f"{' '.join(command)}: {done.stderr}"
    return done.stdout


def get(*what, **options):
    return json.loads(kubectl("get", *what, "-o=json", **options))


def cli(verb, *arguments):
    done = rampgate(verb, "bot", *arguments, "-n", NAMESPACE, timeout=PATIENCE)
    assert done.returncode == 0, f"rampgate {verb}: {done.stdout}{done.stderr}"
    return done.stdout


def rolled_out(deployment, namespace=NAMESPACE):
    """Until the new pods are ready, and the old ones are gone."""
    kubectl(
        "rollout", "status", f"deploy/{deployment}", f"--timeout={PATIENCE}s", namespace=namespace
    )
    eventually(
        lambda: "deletionTimestamp" not in kubectl("get", "pods", "-o=json", namespace=namespace),
        PATIENCE,
        1,
    )


def until(**fields):
    def matching():
        status = get("modelrollout/bot")["status"]
        shown = {name: status.get(name) for name in (*fields, "message", "warnings")}
        assert all(shown[name] == value for name, value in fields.items()), shown
        return status

    return eventually(matching, PATIENCE, 1)


def arms():
    return json.loads(kubectl("exec", "deploy/load", "--", "python", "/code/pod.py", "arms"))


def everyone_gets(answer):
    eventually(lambda: set(arms()) == {answer}, 60, 1)


def client_counts():
    return json.loads(kubectl("logs", "deploy/load", "--tail=1"))


def overlay(folder, image, database):
    """The shipped manifests with the image named, as an installer's own kustomization does."""
    name, _, tag = image.rpartition(":")
    base = MANIFESTS / "ha" if database else MANIFESTS
    kustomization = {
        "resources": [os.path.relpath(base, folder)],
        "images": [{"name": "rampgate", "newName": name, "newTag": tag}],
    }
    storage = kubectl("get", "storageclasses,persistentvolumes", "-o=json", namespace=None)
    if not (database or "is-default-class" in storage or '"Available"' in storage):
        step("The cluster has no storage, so the database is in an emptyDir")
        swap = {"op": "replace", "path": "/spec/template/spec/volumes/0"}
        swap["value"] = {"name": "data", "emptyDir": {}}
        kustomization["patches"] = [{"target": {"kind": "Deployment"}, "patch": json.dumps([swap])}]
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))


def program(name, image, replicas, *arguments):
    container = {
        "name": "main",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "/code/pod.py", *arguments],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if arguments[0] == "model":
        container["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 2}
    pod = {
        "containers": [container],
        "volumes": [{"name": "code", "configMap": {"name": "code"}}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
    kubectl("apply", "-f", "-", stdin=json.dumps(body))
    rolled_out(name)


def install(folder, database):
    step("Installing")
    kubectl("apply", "-k", folder, namespace=None)
    if database:
        secret = ("create", "secret", "generic", "rampgate-database", "--from-file=url=/dev/stdin")
        kubectl(*secret, namespace=SYSTEM, stdin=database)
    rolled_out("rampgate-controller", SYSTEM)


def start_service(image):
    step("Starting a model behind a Service, and its clients")
    kubectl("create", "namespace", NAMESPACE)
    kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "configmap", "code", f"--from-file={FILES / 'pod.py'}")
    kubectl("create", "secret", "generic", "bot-v2", f"--from-literal=key={KEY}")
    program("bot-v1", image, 2, "model", "v1")
    program("bot-v2", image, 0, "model", "v2", KEY)
    kubectl("expose", "deploy/bot-v1", "--name=bot", "--port=80", "--target-port=8000")
    kubectl("expose", "deploy/bot-v2", "--port=8000")
    time.sleep(5)  # For the Service to reach the nodes.
    program("load", image, 1, "load")
    everyone_gets("v1 direct")


def reach_approval():
    step("Adopting the Service")
    kubectl("apply", "-f", FILES / "rollout.yaml")
    cli("adopt")
    everyone_gets("v1 routed")
    step("Running a candidate that needs a Secret and has no pods yet")
    kubectl("patch", "mr/bot", "--type=merge", "-p", json.dumps({"spec": {"candidate": CANDIDATE}}))
    until(reason="AwaitingApproval")


def disturb(database):
    def position():
        run = get("modelrollout/bot")["status"]["state"]["run"]
        return [run[name] for name in ("id", "salt", "stage", "share", "enteredAt")], arms()

    before = position()
    assert set(before[1]) == {"v1 routed", "v2 routed"}
    step("Upgrading the routers, one after another")
    kubectl("rollout", "restart", "deploy/bot-rampgate")
    rolled_out("bot-rampgate")
    step("Deleting a router pod")
    kubectl("delete", kubectl("get", "pods", "-l=rampgate.dev/rollout=bot", "-o=name").split()[0])
    rolled_out("bot-rampgate")
    if "persistentVolumeClaim" in kubectl("get", "pods", "-o=json", namespace=SYSTEM) or database:
        step("Killing the leader")
        leader = get("lease/rampgate", namespace=SYSTEM)["spec"]["holderIdentity"].split("_")[0]
        kubectl("delete", "pod", leader, "--grace-period=1", namespace=SYSTEM)
        rolled_out("rampgate-controller", SYSTEM)
    assert position() == before


def promote_roll_back_and_eject():
    step("Approving")
    until(reason="AwaitingApproval")
    cli("approve")
    kubectl("wait", "--for=condition=Promoted", "mr/bot", f"--timeout={PATIENCE}s")
    everyone_gets("v2 routed")
    step("Rolling back")
    cli("rollback", "--reason=a drill")
    until(phase="RolledBack", serving="v1")
    everyone_gets("v1 routed")
    assert "a drill" in cli("history")
    step("Ejecting")
    cli("eject")
    eventually(lambda: not get("pods", "-l=rampgate.dev/rollout=bot")["items"], PATIENCE, 1)
    everyone_gets("v1 direct")


def delete_and_uninstall(folder):
    step("Adopting again, and promoting the version that only routers can call")
    cli("adopt")
    cli("retry")
    until(run=2, phase="Progressing")
    eventually(lambda: "v2 routed" in arms(), PATIENCE, 1)
    cli("promote", "--force", "--reason=a drill")
    step("Deleting the rollout, and uninstalling")
    kubectl("delete", "mr/bot", f"--timeout={PATIENCE}s")
    kubectl("delete", "-k", folder, f"--timeout={PATIENCE}s", namespace=None)
    rolled_out("bot-rampgate")
    everyone_gets("v2 routed")


def explain():
    print(kubectl("get", "pods,events", check=False)[-6000:])
    for namespace in (SYSTEM, NAMESPACE):
        logs = ("logs", "-l=app.kubernetes.io/name=rampgate", "--tail=30", "--prefix")
        print(kubectl(*logs, namespace=namespace, check=False))


def clean(folder):
    kubectl("patch", "mr/bot", "--type=merge", '-p={"metadata":{"finalizers":null}}', check=False)
    kubectl("delete", "namespace", NAMESPACE, "--timeout=120s", check=False)
    kubectl("delete", "-k", folder, "--timeout=120s", namespace=None, check=False)


def main(folder, options):
    taken = ("crd/modelrollouts.rampgate.dev", f"namespace/{SYSTEM}", f"namespace/{NAMESPACE}")
    if found := kubectl("get", *taken, "--ignore-not-found", "-o=name"):
        sys.exit(f"This cluster already has {found.split()[0]}; use one that is for tests.")
    overlay(folder, options.image, options.database)
    try:
        install(folder, options.database)
        start_service(options.image)
        reach_approval()
        disturb(options.database)
        promote_roll_back_and_eject()
        delete_and_uninstall(folder)
        result = client_counts()
        assert not result["failures"], result
        step(f"No request failed, of {sum(result['answers'].values()):,}: {result['answers']}")
    except AssertionError:
        explain()
        raise
    finally:
        if not options.keep:
            clean(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", default="rampgate:0.1.0", help="NAME:TAG")
    parser.add_argument("--database", help="a PostgreSQL URL that pods reach, for the ha overlay")
    parser.add_argument("--keep", action="store_true", help="leave everything in the cluster")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary).resolve(), parser.parse_args())
