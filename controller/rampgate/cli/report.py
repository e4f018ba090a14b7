"""`rampgate report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rampgate.cli.client import call, path_of, target_of
from rampgate.cli.options import Kubeconfig, KubeContext, Namespace, RolloutName, Server
from rampgate.errors import UserError

app = typer.Typer()


class ReportFormat(StrEnum):
    MARKDOWN = "markdown"
    HTML = "html"


@app.command(rich_help_panel="Look")
def report(
    name: RolloutName,
    run: Annotated[int | None, typer.Option(help="Default: the latest run.", min=1)] = None,
    output: Annotated[
        ReportFormat | None,
        typer.Option("--output", "-o", help="Default: html for a FILE so named, else markdown."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Write it here, not to stdout.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Write a run's record: hypothesis, plan, effects, overrides and history."""
    target = target_of(server, namespace, context, kubeconfig)
    named_html = file is not None and file.suffix.lower() in (".html", ".htm")
    layout = output or (ReportFormat.HTML if named_html else ReportFormat.MARKDOWN)
    query = {"format": layout.value} | ({"run": str(run)} if run else {})
    with target.admin() as client:
        content = call(client, "GET", path_of(target, name, "/report"), params=query).content
    if file is None:
        sys.stdout.buffer.write(content)
        return
    try:
        file.write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from None
