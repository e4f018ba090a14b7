"""The commands that exist only with a cluster: controller, router, adopt and eject."""

from pathlib import Path
from typing import Annotated

import typer

from rampgate.cli import options

PANEL = "In a cluster"

app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def controller(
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
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="Where the Lease is. All namespaces are served."),
    ] = None,
    context: options.KubeContext = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Decide every ModelRollout in the cluster."""
    from rampgate.app.controller import ControllerSettings, run_controller
    from rampgate.kube.client import load_credentials
    from rampgate.spec.config import read_config

    settings = ControllerSettings(
        options.address(admin),
        database,
        read_config(config),
        external_routers,
        router_image,
        advertise,
    )
    run_controller(load_credentials(kubeconfig, context, namespace), settings)


@app.command(rich_help_panel=PANEL)
def router(
    name: options.RolloutName,
    controller: Annotated[
        str, typer.Option(metavar="URL", help="The controller's admin address, for evidence.")
    ],
    listen: options.Listen = options.DEFAULT_LISTEN,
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
    ] = 30,
    parting_status: Annotated[Path | None, typer.Option(hidden=True)] = None,
    namespace: options.Namespace = None,
    context: options.KubeContext = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Carry one ModelRollout's traffic."""
    from rampgate.app.router import allowed_cores, default_cache, run_router
    from rampgate.kube.client import load_credentials
    from rampgate.router.settings import RouterSettings
    from rampgate.spec.resources import Key

    credentials = load_credentials(kubeconfig, context, namespace)
    key = Key(credentials.namespace, name)
    settings = RouterSettings(
        key=key,
        listen=options.address(listen),
        controller=(controller if "://" in controller else f"http://{controller}").rstrip("/"),
        metrics=options.address(metrics) if metrics else None,
        token_file=token_file,
        workers=allowed_cores() if workers is None else max(workers, 1),
        cache=cache or default_cache(credentials, key),
        secrets=secrets,
        drain=drain,
        linger=linger,
    )
    run_router(credentials, settings, parting_status)


@app.command(rich_help_panel=PANEL)
def adopt(
    name: options.RolloutName,
    service: Annotated[
        str | None, typer.Option(help="The Service that clients call. Default: NAME.")
    ] = None,
    timeout: Annotated[str, typer.Option(help="How long to wait for the routers.")] = "5m",
    namespace: options.Namespace = None,
    context: options.KubeContext = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Move an existing Service's clients onto the rollout's routers, failing no request."""
    from rampgate.cli.terminal import say
    from rampgate.cluster import adoption
    from rampgate.kube.rollouts import KubeRollouts
    from rampgate.spec.quantities import parse_duration

    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--timeout") from None
    cluster = KubeRollouts(kubeconfig, context, namespace)
    for line in adoption.adopt(cluster, name, service or name, seconds):
        say(line)


@app.command(rich_help_panel=PANEL)
def eject(
    name: options.RolloutName,
    namespace: options.Namespace = None,
    context: options.KubeContext = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Hand the rollout's clients straight to the version that serves, and stop its routers."""
    from rampgate.cli.terminal import say
    from rampgate.cluster import adoption
    from rampgate.kube.rollouts import KubeRollouts

    for line in adoption.eject(KubeRollouts(kubeconfig, context, namespace), name):
        say(line)
