"""The tree of commands.

Every start imports every group of commands, and `rampgate rollback` must start at once. So a
command imports what is slow only when it runs.
"""

import gc
import sys
from typing import Annotated

import typer

from rampgate.cli import analysis, answers, cluster, inspection, planning, run_control, serve
from rampgate.cli.terminal import errors, plain
from rampgate.errors import UserError

_LEADING_OPTIONS = ("-n", "--namespace", "--context", "--kubeconfig", "--server", "-o", "--output")

app = typer.Typer(
    help="Shadow and canary rollouts for ML and LLM models, decided by statistics.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (serve, planning, cluster, inspection, run_control, analysis, answers):
    app.add_typer(module.group.app)


def main() -> None:
    gc.freeze()  # What the imports made is never garbage, and searching it slows a rollback.
    try:
        # Calling `app` itself would put Typer's handler of crashes in the place of ours.
        typer.main.get_command(app)(_command_first(sys.argv[1:]))
    except UserError as error:
        errors.print(plain("Error: ", "bold red"), plain(error), sep="")
        sys.exit(2)


def _command_first(arguments: list[str]) -> list[str]:
    """kubectl takes `-n prod` before the verb as well as after it, and so must its plugin."""
    arguments = [part for argument in arguments for part in _split_short_option(argument)]
    count = 0
    while count < len(arguments) and arguments[count].partition("=")[0] in _LEADING_OPTIONS:
        count += 1 if "=" in arguments[count] else 2
    return arguments[count:] + arguments[:count]


def _split_short_option(argument: str) -> list[str]:
    """kubectl also takes `-o=json`."""
    return argument.split("=", 1) if argument[:3] in ("-n=", "-o=", "-f=") else [argument]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rampgate {version('rampgate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass
