"""`rampgate dashboard`."""

from typing import Annotated
from urllib.parse import quote

import typer

from rampgate.cli.client import call, path_of, target_of
from rampgate.cli.options import Kubeconfig, KubeContext, Namespace, Server

app = typer.Typer()


@app.command(rich_help_panel="Look")
def dashboard(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Open at this ModelRollout.")
    ] = None,
    port: Annotated[int, typer.Option(help="Default: any free one.", min=0, max=65535)] = 0,
    browser: Annotated[bool, typer.Option(help="Open a browser too.")] = True,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Open the dashboard with your own rights, until Ctrl-C."""
    import asyncio

    from rampgate.cli.dashboard_serving import serve

    target = target_of(server, namespace, context, kubeconfig)
    with target.admin() as client:
        # A wrong name or a missing right is told here, and not in a browser.
        call(client, "GET", path_of(target, name) if name else "/v1/rollouts")
        then = f"&then=rollouts/{quote(target.namespace)}/{quote(name)}" if name else ""
        asyncio.run(serve(client, port, then, browser))
