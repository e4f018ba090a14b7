"""A team's Deployment as a template, a controller that settles quickly, and pods that are ready."""

import sys
import threading

import pytest

from rampgate.errors import UserError
from rampgate.kube.calls import CONFIG_MAPS, DEPLOYMENTS, SERVICES, key_of
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.spec.base import REVISION_LABEL
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, ControllerProcess

QUICKLY_SETTLING = """
from rampgate.cluster.revisions import template_watch
from rampgate.__main__ import main
template_watch.SETTLE_SECONDS = 0.3
main()
"""


def pod(image="model:1", **fields):
    container = {
        "name": "model",
        "image": image,
        "ports": [{"name": "http", "containerPort": 8000}, {"name": "grpc", "containerPort": 9000}],
        "envFrom": [{"configMapRef": {"name": "prompt"}}],
    }
    return {"metadata": {"labels": {"app": NAME}}, "spec": {"containers": [container]} | fields}


def controller_process(cluster, database):
    process = ControllerProcess(cluster, database, "--external-routers")
    process._command = (sys.executable, "-c", QUICKLY_SETTLING, *process._command[1:])
    return process


class Team:
    """It also plays Kubernetes' part, by reporting each revision's pods as ready."""

    def __init__(self, tenant):
        self.tenant = tenant
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._report)

    def __enter__(self):
        self.set_prompt("Be kind.")
        self.set_template()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def set_prompt(self, text):
        self.tenant.send(
            CONFIG_MAPS.apply(CONFIG_MAPS.new(self.tenant.key("prompt"), data={"P": text}))
        )

    def set_template(self, image="model:1", replicas=0, **fields):
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": NAME}}}
        metadata = {"labels": {"app.kubernetes.io/instance": "chart"}}
        body = DEPLOYMENTS.new(
            self.tenant.key(), metadata, spec=spec | {"template": pod(image, **fields)}
        )
        self.tenant.send(DEPLOYMENTS.apply(body))

    def add_rollout(self, replicas=2, **fields):
        """The name of the revision that then serves."""
        size = {"replicas": replicas} if replicas else {}
        self.tenant.apply(LASTING, workloadRef={"name": NAME}, **size, **fields)
        return self.tenant.until(reason="NoCandidate")["serving"]

    def release(self, image):
        """The name of the candidate, once it has users."""
        number = self.tenant.status()["run"] + 1
        self.set_template(image)
        return self.tenant.until(run=number, saying="'percent': 50")["candidate"]

    def promote(self, image):
        name = self.release(image)
        self.tenant.command(promote={"run": self.tenant.status()["run"], "reason": "a test"})
        self.tenant.until(phase="Promoted", serving=name)
        eventually(lambda: "leaving" not in self.tenant.status()["state"])
        return name

    def made(self, kind=DEPLOYMENTS):
        """By name."""
        call = kind.list(self.tenant.namespace, labelSelector=REVISION_LABEL)
        return {key_of(item).name: item for item in self.tenant.send(call)["items"]}

    def revisions(self):
        """The names of those of which any object is left."""
        items = (
            i for kind in (DEPLOYMENTS, SERVICES, CONFIG_MAPS) for i in self.made(kind).values()
        )
        return {item["metadata"]["labels"][REVISION_LABEL] for item in items}

    def replicas(self):
        return {name: item["spec"]["replicas"] for name, item in self.made().items()}

    def _report(self):
        api = KubeClient(load_credentials(self.tenant.cluster.kubeconfig))
        while not self._stop.wait(0.15):
            listing = DEPLOYMENTS.list(self.tenant.namespace, labelSelector=REVISION_LABEL)
            for item in api.send(listing)["items"]:
                generation = item["metadata"]["generation"]
                if item["status"].get("observedGeneration") == generation:
                    continue
                counts = ("replicas", "updatedReplicas", "readyReplicas")
                status = dict.fromkeys(counts, item["spec"]["replicas"])
                changes = {"status": status | {"observedGeneration": generation}}
                try:
                    api.send(DEPLOYMENTS.patch(key_of(item), changes, "status"))
                except UserError:  # It has just been deleted.
                    continue


@pytest.fixture
def team(tenant):
    with Team(tenant) as playing:
        yield playing
