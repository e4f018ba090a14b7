"""How commands are declared, and the options that several of them share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rampgate.errors import UserError
from rampgate.spec.quantities import parse_duration

CommandFunction = Callable[..., None]


class CommandGroup:
    """The commands that `--help` lists under one heading."""

    def __init__(self, heading: str) -> None:
        self.heading = heading
        self.app = typer.Typer()

    def command(
        self, name: str | None = None, help: str | None = None
    ) -> Callable[[CommandFunction], CommandFunction]:
        """As Typer's. A parameter whose type is a dataclass stands for the options in it."""
        register = self.app.command(name, help=help, rich_help_panel=self.heading)
        return lambda function: register(_with_options_expanded(function))


def _with_options_expanded(function: CommandFunction) -> CommandFunction:
    """Typer makes one option of each parameter in a signature, and cannot share a set of them."""
    option_sets: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(parameter.annotation):
            option_set = option_sets[parameter.name] = parameter.annotation
            parameters += [
                parameter.replace(name=field.name, annotation=field.type, default=field.default)
                for field in fields(option_set)
            ]
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def command(**values: Any) -> None:
        for name, option_set in option_sets.items():
            values[name] = option_set(*(values.pop(field.name) for field in fields(option_set)))
        try:
            function(**values)
        except (EOFError, BrokenPipeError) as error:  # Typer would exit 1, which is a verdict.
            raise RuntimeError("a file or a connection ended early") from error

    # As keywords, options with and without a default may come in any order.
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return command


_location_option = functools.partial(typer.Option, rich_help_panel="Where the rollout is")


@dataclass
class KubeOptions:
    """The options that kubectl has too."""

    namespace: Annotated[
        str | None, _location_option("--namespace", "-n", help="Default: the context's.")
    ] = None
    context: Annotated[str | None, _location_option(help="A kubeconfig context.")] = None
    kubeconfig: Annotated[Path | None, _location_option(help="A kubeconfig file.")] = None


@dataclass
class Location(KubeOptions):
    """Where a rollout is: in a cluster, or behind a `rampgate run`."""

    server: Annotated[
        str | None,
        _location_option(
            metavar="URL",
            envvar="RAMPGATE_SERVER",
            help="The admin address of a `rampgate run`, in place of a cluster. "
            "A token is read from RAMPGATE_TOKEN.",
        ),
    ] = None


class OutputFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


RolloutName = Annotated[str, typer.Argument(metavar="NAME", help="The ModelRollout.")]
YamlFile = Annotated[Path, typer.Option("--filename", "-f", metavar="FILE", help="A YAML file.")]
Output = Annotated[OutputFormat, typer.Option("--output", "-o", help="How to print the result.")]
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
        help="Names the judges, Prometheus servers, Datadog accounts and notifiers.",
    ),
]

DEFAULT_ADMIN = "127.0.0.1:8081"
DEFAULT_LISTEN = "127.0.0.1:8080"
DEFAULT_DATABASE = "sqlite:///rampgate.db"


def parse_address(text: str) -> tuple[str, int]:
    """HOST:PORT as a pair. An empty host is loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise typer.BadParameter(f"{text} is no address; write one like 127.0.0.1:8080")
    return host.strip("[]") or "127.0.0.1", int(port)


def parse_seconds(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
