"""Commands that change a run. Each is left in the rollout's status, for the controller."""

import contextlib
import time
from typing import Annotated, Any

import typer

from rampgate.cli.client import ObservedRollout, RolloutClient, target_of
from rampgate.cli.options import (
    Format,
    Kubeconfig,
    KubeContext,
    Namespace,
    Output,
    ReasonText,
    RolloutName,
    Server,
)
from rampgate.cli.terminal import errors, plain, print_json, say
from rampgate.errors import Unreachable, UserError
from rampgate.spec.load import parse
from rampgate.spec.status import Commands

PANEL = "Command"
PATIENCE = 10.0
ROLLBACK_PATIENCE = 0.15
"""Routers obey a rollback without the controller, so there is little to wait for."""

RunNumber = Annotated[
    int | None, typer.Option("--run", help="The run that you mean. Default: the present one.")
]

app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def rollback(
    name: RolloutName,
    reason: ReasonText = None,
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="An earlier version to return to.")
    ] = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """End the run, or after a promotion return to the previous version. Safe to repeat."""
    target = target_of(server, namespace, context, kubeconfig)
    leave(target, name, "rollback", reason=reason, to=to)
    try:
        moved = target.reroute(name) or "Routers obey it there, with no controller."
    except UserError:
        if _taken(target, name, "rollback", PATIENCE).status.pending.rollback:
            raise
        moved = ""
    seen = _taken(target, name, "rollback", ROLLBACK_PATIENCE)
    if output == Format.JSON:
        print_json(seen.status.public())
    elif seen.status.pending.rollback:
        say(f"Rollback of {name} is in its status. {moved}")
    else:
        say(f"{seen.status.phase}, serving {seen.status.serving}. {seen.status.message}")
    if to and to != seen.status.serving and seen.status.reason != "ScalingUp":
        _fail_if_ignored(target, name, seen)


def _plain_command(verb: str, summary: str) -> None:
    def command(
        name: RolloutName,
        reason: ReasonText = None,
        run: RunNumber = None,
        output: Output = Format.TEXT,
        namespace: Namespace = None,
        context: KubeContext = None,
        kubeconfig: Kubeconfig = None,
        server: Server = None,
    ) -> None:
        target = target_of(server, namespace, context, kubeconfig)
        _send(target, name, verb, output, run, reason=reason)

    app.command(verb, help=summary, rich_help_panel=PANEL)(command)


_plain_command("pause", "Hold the run at its share. Guardrails still act.")
_plain_command("resume", "Let a paused run go on.")
_plain_command("approve", "Let the run past the approval stage that it waits in.")
_plain_command("retry", "Start a fresh run of a candidate that was rolled back or stopped.")


@app.command(rich_help_panel=PANEL)
def veto(
    name: RolloutName,
    reason: ReasonText = None,
    lift: Annotated[bool, typer.Option("--lift", help="End the veto.")] = False,
    run: RunNumber = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Hold the run, whatever the numbers say, until the veto is lifted."""
    target = target_of(server, namespace, context, kubeconfig)
    _send(target, name, "veto", output, run, reason=reason, lift=lift)


@app.command(rich_help_panel=PANEL)
def promote(
    name: RolloutName,
    reason: ReasonText = None,
    force: Annotated[bool, typer.Option("--force", help="Overrule the evidence.")] = False,
    run: RunNumber = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Give the candidate all traffic with no verdict. Recorded as an override."""
    if not (force and reason and reason.strip()):
        raise UserError(
            "promote overrules the evidence, so it needs --force and --reason; "
            "to pass an approval stage, use `rampgate approve`"
        )
    target = target_of(server, namespace, context, kubeconfig)
    _send(target, name, "promote", output, run, reason=reason)


def leave(target: RolloutClient, name: str, verb: str, **fields: Any) -> None:
    by = (target.whoami() or "")[:256] or None
    target.command(name, parse(Commands, {verb: fields | {"by": by}}))


def _send(
    target: RolloutClient, name: str, verb: str, output: Format, run: int | None, **fields: Any
) -> None:
    leave(target, name, verb, run=target.get(name).status.run if run is None else run, **fields)
    seen = _taken(target, name, verb, PATIENCE)
    if output == Format.JSON:
        print_json(seen.status.public())
    if getattr(seen.status.pending, verb):
        errors.print(plain(f"The controller has not answered; {verb} waits in status.", "yellow"))
        return
    _fail_if_ignored(target, name, seen)
    if output == Format.TEXT:
        say(seen.status.message)


def _taken(target: RolloutClient, name: str, verb: str, patience: float) -> ObservedRollout:
    """The status once the controller has taken the command, or when patience runs out."""
    deadline = time.monotonic() + patience
    while getattr((seen := target.get(name)).status.pending, verb) and time.monotonic() < deadline:
        time.sleep(0.05)
    return seen


def _fail_if_ignored(target: RolloutClient, name: str, seen: ObservedRollout) -> None:
    if seen.status.pending.dump():
        return
    with contextlib.suppress(Unreachable):
        commands = [entry for entry in target.recent(name) if entry.kind == "command"]
        if commands and commands[-1].reason == "CommandIgnored":
            errors.print(plain(commands[-1].message, "red"))
            raise typer.Exit(1)
