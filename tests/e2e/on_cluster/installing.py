"""Installing Rampgate, as its first release was and as it is today, and removing it."""

import json
import os
import tempfile
import uuid
from pathlib import Path

from tests.e2e.on_cluster.cluster import CLIENTS, PATIENCE, SYSTEM, as_list, kubectl, say
from tests.released.release import released
from tools.manifests import CHART, HIGH_AVAILABILITY

VOLUME = "rampgate-scenario"
DEFINITIONS = [
    f"crd/{plural}.rampgate.dev"
    for plural in ("modelrollouts", "rolloutpolicies", "clusterrolloutpolicies")
]


def install_first_release(options):
    """By a kustomization that names the image, as that release's manual has it."""
    _provide_storage(options)
    name, _, tag = options.released_image.rpartition(":")
    base = released("manifests") / ("ha" if options.database else "")
    with tempfile.TemporaryDirectory() as folder:
        kustomization = {
            "resources": [os.path.relpath(base, Path(folder).resolve())],
            "images": [{"name": "rampgate", "newName": name, "newTag": tag}],
        }
        Path(folder, "kustomization.yaml").write_text(json.dumps(kustomization))
        kubectl("apply", "-k", folder)
    _await_controller(options)


def install(options):
    """Install Rampgate with Helm."""
    _provide_storage(options)
    helm_upgrade(options, "--create-namespace")


def helm_upgrade(options, *more):
    name, _, tag = options.image.rpartition(":")
    image = f"--set-string=image.repository={name},image.tag={tag}"
    database = HIGH_AVAILABILITY if options.database else ()
    SYSTEM.helm("upgrade", "--install", "rampgate", CHART, image, *database, *more)
    _await_controller(options)


def uninstall():
    SYSTEM.helm("uninstall", "rampgate", "--ignore-not-found")
    left = "clusterroles,clusterrolebindings,validatingadmissionpolicies"
    left += ",validatingadmissionpolicybindings"
    kubectl("delete", left, "-l=app.kubernetes.io/part-of=rampgate")
    kubectl("delete", *DEFINITIONS, "--ignore-not-found", f"--timeout={PATIENCE}s")
    SYSTEM.delete()
    SYSTEM.await_deletion()
    kubectl("delete", f"persistentvolume/{VOLUME}", "--ignore-not-found")


def _await_controller(options):
    if options.database:
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"url": options.database}}
        secret["metadata"] = {"name": "rampgate-database"}
        SYSTEM.kubectl("apply", "--server-side", "-f-", stdin=json.dumps(secret))
    SYSTEM.rolled_out("rampgate-controller")


def _provide_storage(options):
    if options.database or "is-default-class" in kubectl("get", "storageclasses", "-o=json"):
        return
    say("The cluster has no storage, so the database is in a folder of its node")
    folder = {"path": f"/var/lib/{VOLUME}/{uuid.uuid4().hex}", "type": "DirectoryOrCreate"}
    claim = {"namespace": SYSTEM.name, "name": "rampgate-data"}
    volume = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
    volume |= {"hostPath": folder, "claimRef": claim}
    opener = {"name": "main", "image": options.image, "command": ["chmod", "777", "/data"]}
    opener["securityContext"] = {"runAsUser": 0}
    opener["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    pod = {"containers": [opener], "volumes": [{"name": "data", "hostPath": folder}]}
    head = {"apiVersion": "v1", "metadata": {"name": VOLUME}}
    objects = as_list(
        head | {"kind": "PersistentVolume", "spec": volume},
        head | {"kind": "Pod", "spec": pod | {"restartPolicy": "Never"}},
    )
    CLIENTS.kubectl("create", "-f-", stdin=objects)
    done = ("--for=jsonpath={.status.phase}=Succeeded", f"--timeout={PATIENCE}s")
    CLIENTS.kubectl("wait", f"pod/{VOLUME}", *done)
    CLIENTS.kubectl("delete", f"pod/{VOLUME}")
