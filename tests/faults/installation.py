"""A whole installation on loopback, with a link that can be cut between any two processes."""

import contextlib
import json
import secrets

import httpx

from rampgate.kube.calls import ROLLOUTS
from rampgate.kube.leader_election import LEASES
from rampgate.kube.rollouts import status_of
from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.faults.processes import ApiServer, RampgateProcess, SmallPostgres
from tests.support.cluster import SYSTEM
from tests.support.judge_server import leaning
from tests.support.models import ModelServer
from tests.support.network import Network
from tests.support.planted_secrets import SECRETS
from tests.support.processes import free_port
from tests.support.tenant import NAME, Tenant

_IN_ENVIRONMENT = ("stable", "candidate", "judge")


class Installation:
    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self.caches = folder / "caches"
        self.cluster = stack.enter_context(ApiServer(folder))
        self.cluster.install()
        self.tenant = Tenant(self.cluster, contextlib.ExitStack())
        self.key = self.tenant.key()
        self.postgres = stack.enter_context(SmallPostgres(max_wal_size="64MB", min_wal_size="32MB"))
        self._database = self.postgres.database()
        self.store = stack.enter_context(contextlib.closing(Store(self._database)))
        self.webhook = stack.enter_context(ModelServer())
        self.judge = stack.enter_context(ModelServer(lambda request: leaning(0.98)))
        self._environment = {name.upper(): SECRETS[name] for name in _IN_ENVIRONMENT}
        self._environment["WEBHOOK_SECRET"] = signing_key = secrets.token_hex(12)
        self.credentials = [signing_key, self.postgres.password, self.cluster.token]
        self.network = stack.enter_context(Network())
        self.controllers = [self._controller(f"controller-{n}") for n in (1, 2)]
        self.routers = [self.router(f"router-{n}") for n in (1, 2)]
        self.processes = self.controllers + self.routers
        self.api = f"/v1/rollouts/{self.key}"
        self.admin = self._service()
        """Where the application reports."""

    def status(self):
        return status_of(self.tenant.send(ROLLOUTS.get(self.key)))

    def get(self, path):
        url = f"http://127.0.0.1:{self.admin.port}{path}"
        headers = {"authorization": f"Bearer {self.cluster.token}"}
        return httpx.get(url, headers=headers, timeout=60, verify=False).raise_for_status().text

    def dump_database(self):
        return self.postgres.dump(self._database)

    def restore_database(self, dump):
        self.postgres.restore(self._database, dump)

    def restore_status(self, status):
        patch = json.dumps([{"op": "replace", "path": "/status", "value": status}])
        where = ("-n", self.tenant.namespace, "patch", "modelrollout", NAME)
        self.cluster.run(*where, "--subresource=status", "--type=json", "-p", patch)

    def leader(self):
        holder = self.tenant.send(LEASES.get(Key(SYSTEM, "rampgate")))["spec"]["holderIdentity"]
        return next(process for process in self.controllers if holder.endswith(f":{process.port}"))

    def token(self, role):
        namespace = self.tenant.namespace
        return self._token_of(namespace, self.cluster.account(namespace, role))

    def router(self, name):
        port = free_port()
        health = free_port()
        links = {"API server": self._to(self.cluster), "controllers": self._service()}
        arguments = (
            *("router", NAME, f"--listen=127.0.0.1:{port}", f"--metrics=127.0.0.1:{health}"),
            *("--workers=1", f"--controller=http://127.0.0.1:{links['controllers'].port}"),
            f"--cache={self.caches / name}.json",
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
        judge = {"url": self.judge.url, "model": "m", "key": {"env": "JUDGE"}}
        settings = {"notifiers": {"hook": notifier}, "judges": {"default": judge}}
        config.write_text(json.dumps(settings))
        arguments = (
            *("controller", f"--admin=127.0.0.1:{port}", f"--database={database}"),
            *("--external-routers", f"--config={config}"),
            self._kubeconfig(self._token_of(SYSTEM, "rampgate-controller"), SYSTEM, links),
        )
        return self._process(name, arguments, port, links, port)

    def _process(self, name, *details):
        process = RampgateProcess(name, self._folder, self._environment, *details)
        self._stack.enter_context(process.log)
        self._stack.callback(process.kill)
        return process

    def _token_of(self, namespace, account):
        self.credentials.append(token := self.cluster.token_of(namespace, account))
        return token

    def _kubeconfig(self, token, namespace, links):
        path = self.cluster.write_kubeconfig({"token": token}, namespace, links["API server"].port)
        return f"--kubeconfig={path}"

    def _to(self, server):
        return self.network.link(lambda: [server.port])

    def _service(self):
        return self.network.link(
            lambda: [process.port for process in self.controllers if process.ready]
        )
