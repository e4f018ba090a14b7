"""Commands that only read: list, status, history and wait."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer

from rampgate.cli.client import ObservedRollout, RolloutClient, call, path_of, target_of
from rampgate.cli.options import (
    Format,
    Kubeconfig,
    KubeContext,
    Namespace,
    Output,
    RolloutName,
    Server,
)
from rampgate.cli.terminal import console, errors, plain, print_json, say
from rampgate.errors import Unreachable, UserError
from rampgate.spec.quantities import parse_duration
from rampgate.spec.state import HistoryEntry

POLL_SECONDS = 0.5
PANEL = "Look"

app = typer.Typer()


@app.command("list", rich_help_panel=PANEL)
def list_rollouts(
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")
    ] = False,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """List the rollouts."""
    from rampgate.cli.status_views import list_view

    target = target_of(server, namespace, context, kubeconfig)
    rollouts = target.list(everywhere)
    if output == Format.JSON:
        print_json([seen.key._asdict() | {"status": seen.status.public()} for seen in rollouts])
    elif rollouts:
        console.print(list_view(rollouts, everywhere))
    else:
        say("No rollouts." if everywhere else f"No rollouts in namespace {target.namespace}.")


@app.command(rich_help_panel=PANEL)
def status(
    name: RolloutName,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it current until the run ends.")
    ] = False,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Show a rollout's stages, metrics and verdict."""
    from rich.live import Live

    from rampgate.cli.status_views import status_view

    target = target_of(server, namespace, context, kubeconfig)
    updates = _until_settled(target, name) if watch else iter([target.get(name)])
    if output == Format.JSON:
        for seen in updates:
            print_json(seen.status.public())
    elif watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for seen in updates:
                live.update(status_view(name, seen.status), refresh=True)
    else:
        for seen in updates:
            console.print(status_view(name, seen.status))


@app.command(rich_help_panel=PANEL)
def history(
    name: RolloutName,
    run: Annotated[int | None, typer.Option(help="Only this run.", min=0)] = None,
    limit: Annotated[int, typer.Option(help="The latest so many.", min=1, max=10_000)] = 1000,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Show every decision and command, with its reason."""
    from rampgate.cli.status_views import history_view

    target = target_of(server, namespace, context, kubeconfig)
    query = {"limit": limit} | ({} if run is None else {"run": run})
    try:
        with target.admin() as client:
            answer = call(client, "GET", path_of(target, name, "/history"), params=query)
        entries = [HistoryEntry.model_validate(entry) for entry in answer.json()]
    except UserError as error:
        entries = [entry for entry in target.recent(name) if run in (None, entry.run)][-limit:]
        errors.print(plain(f"Showing only the lines that status keeps: {error}", "yellow"))
    if output == Format.JSON:
        print_json([entry.dump() for entry in entries])
    else:
        console.print(history_view(entries) if entries else "Nothing has been decided yet.")


@app.command(rich_help_panel=PANEL)
def wait(
    name: RolloutName,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up after so long, such as 2h.")
    ] = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Wait for the verdict on the present spec. Exit 0 only on its promotion."""
    try:
        patience = None if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise UserError(f"--timeout: {error}") from None
    target, told = target_of(server, namespace, context, kubeconfig), None
    for seen in _until_settled(target, name, patience):
        news = (seen.status.run, seen.status.reason, seen.status.stage and seen.status.stage.index)
        if output == Format.TEXT and seen.current and news != told:
            say(seen.status.message)
            told = news
    if output == Format.JSON:
        print_json(seen.status.public())
    if not _settled(seen):
        errors.print(plain(f"No verdict after {timeout}."))
    raise typer.Exit(0 if _settled(seen) and _holds(seen, "Promoted") else 1)


def _until_settled(
    target: RolloutClient, name: str, patience: float | None = None
) -> Iterator[ObservedRollout]:
    """Each new status, the last being the one that ends the run. It rides out a restart."""
    start, seen = time.monotonic(), target.get(name)
    yield seen
    while not _settled(seen) and (patience is None or time.monotonic() - start < patience):
        time.sleep(POLL_SECONDS)
        try:
            latest = target.get(name)
        except Unreachable:
            continue
        if latest != seen:
            yield (seen := latest)


def _settled(seen: ObservedRollout) -> bool:
    under_way = seen.status.phase in (None, "Progressing", "Holding")
    return seen.current and not (under_way or _holds(seen, "Reconciling"))


def _holds(seen: ObservedRollout, condition: str) -> bool:
    return any(c.type == condition and c.status == "True" for c in seen.status.conditions)
