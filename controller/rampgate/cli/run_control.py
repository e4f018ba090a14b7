"""Commands that change a run. Each is left in the rollout's status, for the controller."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from rampgate.cli.client import ObservedRollout, RolloutClient, connect
from rampgate.cli.options import CommandGroup, Location, Output, OutputFormat, RolloutName
from rampgate.cli.terminal import print_json, say, warn
from rampgate.errors import UserError
from rampgate.lifecycle.command_queue import meaning, new_id, result_of
from rampgate.messages.commands import command_waits
from rampgate.routing import awaiting_pods, rollback_in_force, rollback_target, routing_of
from rampgate.spec.load import parse
from rampgate.spec.status import CommandResult, Commands, Status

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


@dataclass(frozen=True, slots=True)
class Answer:
    status: Status
    result: CommandResult | None
    """None if the controller keeps none, as that of 0.1.0 does not."""

    @property
    def refused(self) -> bool:
        return self.result is not None and self.result.outcome == "refused"

    @property
    def waiting(self) -> bool:
        if self.result:
            return self.result.outcome == "waiting"
        return bool(self.status.pending.names)


@group.command()
def rollback(
    *,
    name: RolloutName,
    reason: ReasonText = None,
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="An earlier version to return to.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if the version to return to cannot serve.")
    ] = False,
    options: CommandOptions,
) -> None:
    """End the run, or after a promotion return to the previous version. Safe to repeat."""
    client = connect(options)
    seen = client.get(name)
    meant = _meaning("rollback", seen.status, options.run, to)
    if seen.generation != seen.status.observed_generation and not (
        meant.get("version") or options.run
    ):
        meant = {}  # It may be meant for a candidate that the controller has yet to see.
    sent = send_command(
        client, name, "rollback", reason=reason, to=to, force=force or None, **meant
    )
    answer = wait_for_result(client, name, sent, 0)
    moved = None
    if not answer.refused:
        try:
            moved = client.roll_back_route(name) or _what_routers_do(answer.status)
        except UserError:
            if (answer := wait_for_result(client, name, sent)).waiting:
                raise
        answer = wait_for_result(client, name, sent, ROLLBACK_WAIT_SECONDS)
    status = answer.status
    outcome = f"{status.phase}, serving {status.serving}. {status.message}"
    if answer.waiting:
        outcome = f"Rollback of {name} is in its status. {moved}"
    elif answer.result and answer.result.outcome == "unchanged":
        outcome = f"{answer.result.message} {outcome}"
    _show(answer, options, outcome, status.phase == "RolledBack" and to in (None, status.serving))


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
    seen = None
    if has_reason and not force:
        seen = connect(options).get(name)
        force = seen.status.phase == "Promoted"
    if not (force and has_reason):
        raise UserError(
            "promote overrules the evidence, so it needs --force and --reason; to end a holdback, "
            "--reason is enough; to pass an approval stage, use `rampgate approve`"
        )
    _send_and_show(name, "promote", options, seen, reason=reason)


def send_command(client: RolloutClient, name: str, verb: str, **fields: Any) -> str:
    """Returns the command's id."""
    command_id = new_id()
    client.command(
        name, parse(Commands, {verb: fields | {"id": command_id, "by": client.author()}})
    )
    return command_id


def wait_for_result(
    client: RolloutClient, name: str, command_id: str, seconds: float = WAIT_SECONDS
) -> Answer:
    """Until the command has one, or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        status = client.get(name).status
        answer = Answer(status, result_of(status, command_id))
        if not answer.waiting or time.monotonic() >= deadline:
            return answer
        time.sleep(0.05)


def _meaning(verb: str, status: Status, run: int | None, to: str | None = None) -> dict[str, Any]:
    """What the status shows, unless `--run` names a run other than its own."""
    return meaning(verb, status, to) if run in (None, status.run) else {"run": run}


def _what_routers_do(status: Status) -> str:
    """With a rollback that waits. Raises UserError if nobody moves until the controller acts."""
    rollback = rollback_in_force(status)
    if not (rollback and status.state):
        return "Routers obey it there, with no controller."
    target = rollback_target(status, rollback.to) or status.state.serving
    if awaiting_pods(status):
        run = status.state.run
        left = run.candidate if run else status.state.serving
        raise UserError(
            f"the rollback is in status, but {left.name} serves until the "
            f"controller has scaled {target.name} up, and the controller does not answer"
        )
    routing = routing_of(status)
    name = (routing.stable if routing else target).name
    return f"Routers obey it there, with no controller: everyone goes to {name}."


def _send_and_show(
    name: str,
    verb: str,
    options: CommandOptions,
    seen: ObservedRollout | None = None,
    **fields: Any,
) -> None:
    client = connect(options)
    seen = seen or client.get(name)
    meant = _meaning(verb, seen.status, options.run)
    if seen.generation != seen.status.observed_generation:
        meant.pop("version", None)  # The sender has edited the spec, and means what it names.
    answer = wait_for_result(client, name, send_command(client, name, verb, **meant, **fields))
    if answer.waiting:
        warn(command_waits(verb), "yellow")
    _show(answer, options, None if answer.waiting else answer.status.message)


def _show(
    answer: Answer, options: CommandOptions, outcome: str | None, evident: bool = False
) -> None:
    """Exits 1 if the command was refused. `evident` says that the status shows it to be done."""
    if options.output == OutputFormat.JSON:
        result = {"result": answer.result.dump()} if answer.result else {}
        print_json(answer.status.public() | result)
    if answer.result and answer.refused:
        warn(answer.result.message, "red")
        raise typer.Exit(1)
    if not (answer.result or answer.waiting or evident):
        raise UserError("the controller kept no result of the command; see `rampgate history`")
    if outcome and options.output == OutputFormat.TEXT:
        say(outcome)
