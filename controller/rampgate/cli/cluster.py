"""The commands that exist only with a cluster: controller, router, adopt and eject."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from rampgate.cli import options
from rampgate.cli.options import CommandGroup, KubeOptions, parse_address
from rampgate.cli.terminal import say
from rampgate.spec.quantities import parse_duration
from rampgate.spec.resources import Key

group = CommandGroup("In a cluster")


@dataclass
class ControllerKubeOptions(KubeOptions):
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="Where the Lease is. All namespaces are served."),
    ] = None


@group.command()
def controller(
    *,
    admin: options.Admin = options.DEFAULT_ADMIN,
    database: options.Database = options.DEFAULT_DATABASE,
    config: options.ConfigFile = None,
    external_routers: Annotated[
        bool, typer.Option("--external-routers", help="Create no router pods and no Services.")
    ] = False,
    router_image: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Default: the controller's own.")
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where router pods reach the admin address."),
    ] = None,
    kube: ControllerKubeOptions,
) -> None:
    """Decide every ModelRollout in the cluster."""
    from rampgate.app.controller import ControllerSettings, run_controller
    from rampgate.kube.client import load_credentials
    from rampgate.spec.config import read_config

    settings = ControllerSettings(
        parse_address(admin),
        database,
        read_config(config),
        external_routers,
        router_image,
        advertise,
    )
    run_controller(load_credentials(kube.kubeconfig, kube.context, kube.namespace), settings)


@group.command()
def router(
    name: options.RolloutName,
    controller: Annotated[
        str, typer.Option(metavar="URL", help="The controller's admin address, for evidence.")
    ],
    kube: KubeOptions,
    listen: options.Listen = options.DEFAULT_LISTEN,
    also_listen: Annotated[
        list[int] | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="A further port for the same clients."),
    ] = None,
    relay: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=65535, metavar="PORT", help="Pass this port on to the serving version."
        ),
    ] = None,
    metrics: options.Metrics = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Default: one for each core allowed, up to 16.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keeps the last routing. Default: in ~/.cache/rampgate."),
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The token for evidence. Default: the kubeconfig's."),
    ] = None,
    secrets: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Holds Secret headers, as NAME/KEY.")
    ] = None,
    linger: Annotated[
        float, typer.Option(min=0, help="Seconds to serve on, unready, after SIGTERM.")
    ] = 0,
    drain: Annotated[
        float, typer.Option(min=0, help="Seconds after that for requests to finish.")
    ] = 300,
    parting_status: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Carry one ModelRollout's traffic."""
    from rampgate.app.router import allowed_cores, default_cache, run_router
    from rampgate.kube.client import load_credentials
    from rampgate.router.settings import RouterSettings

    credentials = load_credentials(kube.kubeconfig, kube.context, kube.namespace)
    key = Key(credentials.namespace, name)
    settings = RouterSettings(
        key=key,
        listen=parse_address(listen),
        also_listen=tuple(also_listen or ()),
        relay=tuple(relay or ()),
        relay_http2_and_tls=True,
        controller=(controller if "://" in controller else f"http://{controller}").rstrip("/"),
        metrics=parse_address(metrics) if metrics else None,
        token_file=token_file,
        workers=allowed_cores() if workers is None else max(workers, 1),
        cache=cache or default_cache(credentials, key),
        secrets=secrets,
        drain=drain,
        linger=linger,
    )
    run_router(credentials, settings, parting_status)


@group.command()
def adopt(
    name: options.RolloutName,
    kube: KubeOptions,
    service: Annotated[
        str | None, typer.Option(help="The Service that clients call. Default: NAME.")
    ] = None,
    timeout: Annotated[str, typer.Option(help="How long to wait for the routers.")] = "5m",
) -> None:
    """Move an existing Service's clients onto the rollout's routers, failing no request."""
    from rampgate.cluster import adoption
    from rampgate.kube.rollouts import KubeRollouts

    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--timeout") from None
    rollouts = KubeRollouts(kube.kubeconfig, kube.context, kube.namespace)
    for line in adoption.adopt(rollouts, name, service or name, seconds):
        say(line)


@group.command()
def eject(
    name: options.RolloutName,
    kube: KubeOptions,
    force: Annotated[
        bool, typer.Option("--force", help="Patch a Service whose selector is in Git, too.")
    ] = False,
) -> None:
    """Hand the rollout's clients straight to the version that serves, and stop its routers."""
    from rampgate.cluster import adoption
    from rampgate.kube.rollouts import KubeRollouts

    rollouts = KubeRollouts(kube.kubeconfig, kube.context, kube.namespace)
    for line in adoption.eject(rollouts, name, force):
        say(line)
