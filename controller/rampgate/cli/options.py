"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


_WHERE = "Where the rollout is"

RolloutName = Annotated[str, typer.Argument(metavar="NAME", help="The ModelRollout.")]
File = Annotated[Path, typer.Option("--filename", "-f", metavar="FILE", help="A YAML file.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
ReasonText = Annotated[str | None, typer.Option("--reason", help="Why, for the history.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="Default: the context's.", rich_help_panel=_WHERE),
]
KubeContext = Annotated[
    str | None, typer.Option("--context", help="A kubeconfig context.", rich_help_panel=_WHERE)
]
Kubeconfig = Annotated[
    Path | None, typer.Option("--kubeconfig", help="A kubeconfig file.", rich_help_panel=_WHERE)
]
Server = Annotated[
    str | None,
    typer.Option(
        "--server",
        metavar="URL",
        envvar="RAMPGATE_SERVER",
        help="The admin address of a `rampgate run`, in place of a cluster. "
        "A token is read from RAMPGATE_TOKEN.",
        rich_help_panel=_WHERE,
    ),
]
Admin = Annotated[
    str, typer.Option("--admin", metavar="HOST:PORT", help="Where the API and dashboard listen.")
]
Listen = Annotated[str, typer.Option("--listen", metavar="HOST:PORT", help="Where clients call.")]
Metrics = Annotated[
    str | None,
    typer.Option(
        "--metrics", metavar="HOST:PORT", help="Where the router's health and metrics are."
    ),
]
Database = Annotated[
    str,
    typer.Option(
        "--database",
        metavar="URL",
        envvar="RAMPGATE_DATABASE",
        help="sqlite:///PATH or postgresql://USER@HOST/NAME.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="RAMPGATE_CONFIG",
        help="Names the judges, Prometheus servers and notifiers.",
    ),
]

DEFAULT_ADMIN = "127.0.0.1:8081"
DEFAULT_LISTEN = "127.0.0.1:8080"
DEFAULT_DATABASE = "sqlite:///rampgate.db"


def address(text: str) -> tuple[str, int]:
    """HOST:PORT as a pair. An empty host is loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise typer.BadParameter(f"{text} is no address; write one like 127.0.0.1:8080")
    return host.strip("[]") or "127.0.0.1", int(port)
