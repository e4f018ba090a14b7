"""Traefik in front of model servers, with the parts of a cluster that a bare API server lacks."""

import threading
from collections import Counter

import httpx

from rampgate.cluster.routes.gateway_api import API_VERSION
from rampgate.kube.calls import DEPLOYMENTS, Kind
from rampgate.spec.resources import Key
from tests.support.models import ModelServer, Reply
from tests.support.network_namespace import ADDRESS, resolving
from tests.support.processes import RAMPGATE, Process, eventually, free_port
from tests.support.programs import program
from tests.support.routes import set_endpoint

CLASSES = Kind(API_VERSION, "GatewayClass", "gatewayclasses")
GATEWAYS = Kind(API_VERSION, "Gateway", "gateways")
PARENT = {"name": "public", "namespace": "default"}


class Traefik(Process):
    def __init__(self, cluster):
        port = free_port()
        self.url, self.metrics = f"http://127.0.0.1:{port}", f"127.0.0.1:{free_port()}"
        owner = {"controllerName": "traefik.io/gateway-controller"}
        cluster.api.send(CLASSES.create(CLASSES.new(Key("", "traefik"), spec=owner)))
        listener = {"name": "web", "port": port, "protocol": "HTTP"}
        listener["allowedRoutes"] = {"namespaces": {"from": "All"}}
        spec = {"gatewayClassName": "traefik", "listeners": [listener]}
        cluster.api.send(GATEWAYS.create(GATEWAYS.new(Key("default", "public"), spec=spec)))
        super().__init__(
            program("traefik"),
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            f"--entryPoints.web.address=127.0.0.1:{port}",
            f"--entryPoints.metrics.address={self.metrics}",
            "--metrics.prometheus.entryPoint=metrics",
            "--providers.kubernetesGateway",
            env={"KUBECONFIG": str(cluster.kubeconfig), "KUBE_FEATURE_WatchListClient": "false"},
        )


class Model(ModelServer):
    """Answers with its name, and fails each `failing`th request."""

    def __init__(self, name, failing=0):
        super().__init__(self._answer)
        self.name, self.failing = name, failing

    def server_bind(self):
        self.server_address = (ADDRESS, 0)
        super().server_bind()

    def _answer(self, request):
        fails = self.failing and len(self.received) % self.failing == 0
        return Reply({"model": self.name}, 500 if fails else 200)


class Clients:
    """Requests through the gateway. Each answer is (status, model, whether a router gave it)."""

    def __init__(self, url, host):
        self.answers = []
        self._client = httpx.Client(base_url=url, headers={"host": host}, timeout=30, verify=False)
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._send) for _ in range(3)]

    def ask(self):
        try:
            answer = self._client.post("/predict", headers={"x-user-id": str(len(self.answers))})
        except httpx.HTTPError as error:
            return repr(error), None, False
        model = answer.json()["model"] if answer.content.startswith(b"{") else None
        return answer.status_code, model, "x-rampgate-backend" in answer.headers

    def only(self, model, routed=False):
        """Wait until this model gives every answer."""
        eventually(lambda: set(self.answers[-60:]) == {(200, model, routed)})

    def failures(self):
        return Counter((status, model) for status, model, _ in self.answers if status != 200)

    def _send(self):
        while not self._stop.wait(0.02):
            self.answers.append(self.ask())

    def __enter__(self):
        eventually(lambda: self.ask()[0] == 200)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._client.close()


class RouterPod:
    """Runs a router while its Deployment asks for one, and kills it, with no grace, when not."""

    def __init__(self, tenant, controller, folder):
        self._tenant, self._port, self._health = tenant, free_port(), f"127.0.0.1:{free_port()}"
        account = tenant.cluster.account(tenant.namespace, "rampgate-router")
        self._command = (
            *resolving(folder, [f"bot-v{n}.{tenant.namespace}.svc" for n in (1, 2, 3)]),
            *(RAMPGATE, "router", "bot", f"--listen={ADDRESS}:{self._port}", "--workers=1"),
            *(f"--metrics={self._health}", f"--controller={controller.url}"),
            f"--cache={folder / 'routing.json'}",
            f"--kubeconfig={tenant.cluster.kubeconfig_of(tenant.namespace, account)}",
        )
        self.process, self._stop = None, threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def _follow(self):
        while not self._stop.wait(0.1):
            found = self._tenant.get(DEPLOYMENTS, "bot-rampgate")
            replicas = found["spec"]["replicas"] if found else 0
            if replicas and not self.process:
                self.process = Process(*self._command)
                eventually(lambda: httpx.get(f"http://{self._health}/readyz").is_success, 120, 0.3)
            elif self.process and not replicas:
                self.process.stop(timeout=0)
                self.process = None
            if (
                found
                and found["status"].get("observedGeneration") != found["metadata"]["generation"]
            ):
                self._report(found, replicas)

    def _report(self, deployment, replicas):
        counts = ("replicas", "readyReplicas", "updatedReplicas", "availableReplicas")
        status = dict.fromkeys(counts, replicas)
        status["observedGeneration"] = deployment["metadata"]["generation"]
        self._tenant.patch(DEPLOYMENTS, "bot-rampgate", {"status": status}, "status")
        set_endpoint(self._tenant, "bot", self._port, ready=bool(replicas))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        if self.process:
            self.process.__exit__()
