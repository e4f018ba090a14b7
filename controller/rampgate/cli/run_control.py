"""Commands that change a run. Each is left in the rollout's status, for the controller."""

import contextlib
import time
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from rampgate.cli.client import RolloutClient, connect
from rampgate.cli.options import CommandGroup, Location, Output, OutputFormat, RolloutName
from rampgate.cli.terminal import print_json, say, warn
from rampgate.errors import Unreachable, UserError
from rampgate.spec.load import parse
from rampgate.spec.reasons import Reason
from rampgate.spec.status import Commands, Status

WAIT_SECONDS = 10.0
ROLLBACK_WAIT_SECONDS = 0.15
"""Routers obey a rollback without the controller, so there is little to wait for."""

ReasonText = Annotated[str | None, typer.Option("--reason", help="Why, for the history.")]

group = CommandGroup("Command")


@dataclass
class CommandOptions(Location):
    run: Annotated[
        int | None, typer.Option(help="The run that you mean. Default: the present one.")
    ] = None
    output: Output = OutputFormat.TEXT


@group.command()
def rollback(
    name: RolloutName,
    location: Location,
    reason: ReasonText = None,
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="An earlier version to return to.")
    ] = None,
    output: Output = OutputFormat.TEXT,
) -> None:
    """End the run, or after a promotion return to the previous version. Safe to repeat."""
    client = connect(location)
    send_command(client, name, "rollback", reason=reason, to=to)
    try:
        routing = client.roll_back_route(name) or "Routers obey it there, with no controller."
    except UserError:
        if wait_for_controller(client, name, "rollback").pending.rollback:
            raise
        routing = ""
    status = wait_for_controller(client, name, "rollback", ROLLBACK_WAIT_SECONDS)
    if output == OutputFormat.JSON:
        print_json(status.public())
    elif status.pending.rollback:
        say(f"Rollback of {name} is in its status. {routing}")
    else:
        say(f"{status.phase}, serving {status.serving}. {status.message}")
    if to and to != status.serving and status.reason != Reason.SCALING_UP:
        _fail_if_ignored(client, name, status)


def _add_simple_command(verb: str, summary: str) -> None:
    @group.command(verb, help=summary)
    def command(*, name: RolloutName, reason: ReasonText = None, options: CommandOptions) -> None:
        _send_and_show(name, verb, options, reason=reason)


_add_simple_command("pause", "Hold the run at its share. Guardrails still act.")
_add_simple_command("resume", "Let a paused run go on.")
_add_simple_command("approve", "Let the run past the approval stage that it waits in.")
_add_simple_command("retry", "Start a fresh run of a candidate that was rolled back or stopped.")


@group.command()
def veto(
    *,
    name: RolloutName,
    reason: ReasonText = None,
    lift: Annotated[bool, typer.Option("--lift", help="End the veto.")] = False,
    options: CommandOptions,
) -> None:
    """Hold the run, whatever the numbers say, until the veto is lifted."""
    _send_and_show(name, "veto", options, reason=reason, lift=lift)


@group.command()
def promote(
    *,
    name: RolloutName,
    reason: ReasonText = None,
    force: Annotated[bool, typer.Option("--force", help="Overrule the evidence.")] = False,
    options: CommandOptions,
) -> None:
    """Give the candidate all traffic with no verdict, or end its holdback. It is an override."""
    has_reason = bool(reason and reason.strip())
    # After the promotion only a holdback is left to end, and no verdict to overrule.
    if has_reason and not force:
        status = connect(options).get(name).status
        force = status.phase == "Promoted"
        options.run = status.run if options.run is None else options.run
    if not (force and has_reason):
        raise UserError(
            "promote overrules the evidence, so it needs --force and --reason; to end a holdback, "
            "--reason is enough; to pass an approval stage, use `rampgate approve`"
        )
    _send_and_show(name, "promote", options, reason=reason)


def send_command(client: RolloutClient, name: str, verb: str, **fields: Any) -> None:
    client.command(name, parse(Commands, {verb: fields | {"by": client.author()}}))


def wait_for_controller(
    client: RolloutClient, name: str, verb: str, seconds: float = WAIT_SECONDS
) -> Status:
    """The status once the controller has taken the command, or when the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        status = client.get(name).status
        if not getattr(status.pending, verb) or time.monotonic() >= deadline:
            return status
        time.sleep(0.05)


def _send_and_show(name: str, verb: str, options: CommandOptions, **fields: Any) -> None:
    client = connect(options)
    run = client.get(name).status.run if options.run is None else options.run
    send_command(client, name, verb, run=run, **fields)
    status = wait_for_controller(client, name, verb)
    if options.output == OutputFormat.JSON:
        print_json(status.public())
    if getattr(status.pending, verb):
        warn(f"The controller has not answered; {verb} waits in status.", "yellow")
        return
    _fail_if_ignored(client, name, status)
    if options.output == OutputFormat.TEXT:
        say(status.message)


def _fail_if_ignored(client: RolloutClient, name: str, status: Status) -> None:
    if status.pending.dump():
        return
    with contextlib.suppress(Unreachable):
        commands = [entry for entry in client.recent_history(name) if entry.kind == "command"]
        if commands and commands[-1].reason == Reason.COMMAND_IGNORED:
            warn(commands[-1].message, "red")
            raise typer.Exit(1)
