"""A whole installation on loopback, with a link that can be cut between any two processes."""

import contextlib
import json

from rampgate.kube.calls import ROLLOUTS
from rampgate.kube.leader_election import LEASES
from rampgate.kube.rollouts import status_of
from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.faults.network import Network
from tests.faults.processes import ApiServer, RampgateProcess, SmallPostgres
from tests.support.cluster import SYSTEM
from tests.support.models import ModelServer
from tests.support.processes import free_port
from tests.support.tenant import NAME, Tenant


class Installation:
    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self.cluster = stack.enter_context(ApiServer(folder))
        self.cluster.install()
        self.tenant = Tenant(self.cluster, contextlib.ExitStack())
        self.key = self.tenant.key()
        self.postgres = stack.enter_context(SmallPostgres(max_wal_size="64MB", min_wal_size="32MB"))
        self._database = self.postgres.database()
        self.store = stack.enter_context(contextlib.closing(Store(self._database)))
        self.webhook = stack.enter_context(ModelServer())
        self._network = stack.enter_context(Network())
        self.controllers = [self._controller(f"controller-{n}") for n in (1, 2)]
        self.routers = [self.router(f"router-{n}") for n in (1, 2)]
        self.admin = self._service()
        """Where the application reports."""

    def status(self):
        return status_of(self.tenant.send(ROLLOUTS.get(self.key)))

    def leader(self):
        holder = self.tenant.send(LEASES.get(Key(SYSTEM, "rampgate")))["spec"]["holderIdentity"]
        return next(process for process in self.controllers if holder.endswith(f":{process.port}"))

    def token(self, role):
        namespace = self.tenant.namespace
        return self.cluster.token_of(namespace, self.cluster.account(namespace, role))

    def router(self, name):
        port = free_port()
        health = free_port()
        links = {"API server": self._to(self.cluster), "controllers": self._service()}
        arguments = (
            *("router", NAME, f"--listen=127.0.0.1:{port}", f"--metrics=127.0.0.1:{health}"),
            *("--workers=1", f"--controller=http://127.0.0.1:{links['controllers'].port}"),
            f"--cache={self._folder / name}.json",
            self._kubeconfig(self.token("rampgate-router"), self.tenant.namespace, links),
        )
        return self._process(name, arguments, health, links, port)

    def _controller(self, name):
        port = free_port()
        links = {"API server": self._to(self.cluster), "PostgreSQL": self._to(self.postgres)}
        database = self._database.replace(
            f":{self.postgres.port}/", f":{links['PostgreSQL'].port}/"
        )
        webhook = {"url": self.webhook.url, "secret": {"env": "WEBHOOK_SECRET"}}
        notifier = {"webhook": webhook, "namespaces": ["*"], "default": True}
        config = self._folder / "config.yaml"
        config.write_text(json.dumps({"notifiers": {"hook": notifier}}))
        arguments = (
            *("controller", f"--admin=127.0.0.1:{port}", f"--database={database}"),
            *("--external-routers", f"--config={config}"),
            self._kubeconfig(self.cluster.token_of(SYSTEM, "rampgate-controller"), SYSTEM, links),
        )
        return self._process(name, arguments, port, links, port)

    def _process(self, name, *details):
        process = RampgateProcess(name, self._folder, *details)
        self._stack.callback(process.kill)
        return process

    def _kubeconfig(self, token, namespace, links):
        path = self.cluster.write_kubeconfig({"token": token}, namespace, links["API server"].port)
        return f"--kubeconfig={path}"

    def _to(self, server):
        return self._network.link(lambda: [server.port])

    def _service(self):
        return self._network.link(
            lambda: [process.port for process in self.controllers if process.ready]
        )
