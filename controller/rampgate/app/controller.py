"""`rampgate controller`: a cluster as the source, with leader election and RBAC."""

import contextlib
import logging
import os
import socket
from dataclasses import dataclass, field
from importlib.metadata import version

import uvloop

from rampgate import egress, logs
from rampgate.app.admin_server import running_controller
from rampgate.cluster.rbac import ClusterAuthorizer
from rampgate.cluster.routers.manifests import RouterPodSettings
from rampgate.cluster.source import ClusterSource
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import PODS, Object, dig
from rampgate.kube.client import Credentials
from rampgate.kube.leader_election import LeaderElection
from rampgate.signals import until_signalled
from rampgate.spec.config import Config
from rampgate.spec.resources import Key
from rampgate.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ControllerSettings:
    admin: tuple[str, int]
    database: str = field(repr=False)
    config: Config
    external_routers: bool
    router_image: str | None
    advertise: str | None


def run_controller(credentials: Credentials, settings: ControllerSettings) -> None:
    logs.configure()
    with contextlib.closing(Store(settings.database)) as store:
        uvloop.run(_serve(credentials, settings, store))


async def _serve(credentials: Credentials, settings: ControllerSettings, store: Store) -> None:
    host, port = settings.admin
    # No two live controllers share an address, and one that restarts need not wait out its Lease.
    identity = f"{socket.gethostname()}_{host}:{port or os.getpid()}"
    # Reviews have connections of their own, so that a flood of tokens cannot starve the Lease.
    async with AsyncKubeClient(credentials) as api, AsyncKubeClient(credentials) as reviews:
        election = LeaderElection(api, Key(credentials.namespace, "rampgate"), identity)
        routers = None if settings.external_routers else await _router_pods(api, settings)
        source = ClusterSource(api, election, routers)
        rbac = ClusterAuthorizer(reviews)
        async with running_controller(source, store, rbac, settings.config, settings.admin) as url:
            log.info("The admin address is %s", url)
            await until_signalled()


async def _router_pods(api: AsyncKubeClient, settings: ControllerSettings) -> RouterPodSettings:
    """Routers run the controller's own image, so an upgrade of the one upgrades the others."""
    namespace = api.credentials.namespace
    name = os.environ.get("POD_NAME")
    pod = await api.send(PODS.get(Key(namespace, name))) if name else {}
    containers = dig(pod, "spec", "containers", default=())
    own: Object = next((each for each in containers if each["name"] == "controller"), {})
    return RouterPodSettings(
        settings.router_image or own.get("image") or f"rampgate:{version('rampgate')}",
        settings.advertise or f"http://rampgate.{namespace}.svc:8081",
        own.get("imagePullPolicy"),
        tuple(secret["name"] for secret in dig(pod, "spec", "imagePullSecrets", default=())),
        egress=egress.shareable_variables(),
    )
