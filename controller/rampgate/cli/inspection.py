"""Commands that only read: list, status, history, wait, dashboard and report."""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from rampgate.cli import options
from rampgate.cli.client import ObservedRollout, RolloutClient, call, connect
from rampgate.cli.options import CommandGroup, Location, Output, OutputFormat, RolloutName
from rampgate.cli.terminal import console, print_json, say, warn
from rampgate.errors import Unreachable, UserError

if TYPE_CHECKING:
    import httpx

POLL_SECONDS = 0.5

group = CommandGroup("Look")


@group.command("list")
def list_rollouts(
    location: Location,
    everywhere: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")
    ] = False,
    output: Output = OutputFormat.TEXT,
) -> None:
    """List the rollouts."""
    from rampgate.cli.status_views import list_view

    client = connect(location)
    rollouts = client.list(everywhere)
    if output == OutputFormat.JSON:
        print_json([each.key._asdict() | {"status": each.status.public()} for each in rollouts])
    elif rollouts:
        console.print(list_view(rollouts, everywhere))
    else:
        say("No rollouts." if everywhere else f"No rollouts in namespace {client.namespace}.")


@group.command("status")
def show_status(
    name: RolloutName,
    location: Location,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it current until the run ends.")
    ] = False,
    output: Output = OutputFormat.TEXT,
) -> None:
    """Show a rollout's stages, metrics and verdict."""
    from rich.live import Live

    from rampgate.cli.status_views import status_view

    client = connect(location)
    updates = _watch(client, name, _has_ended) if watch else [client.get(name)]
    if output == OutputFormat.JSON:
        for rollout in updates:
            print_json(rollout.status.public())
    elif watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for rollout in updates:
                live.update(status_view(name, rollout.status), refresh=True)
    else:
        for rollout in updates:
            console.print(status_view(name, rollout.status))


@group.command()
def history(
    name: RolloutName,
    location: Location,
    run: Annotated[int | None, typer.Option(help="Only this run.", min=0)] = None,
    limit: Annotated[int, typer.Option(help="The latest so many.", min=1, max=10_000)] = 1000,
    output: Output = OutputFormat.TEXT,
) -> None:
    """Show every decision and command, with its reason."""
    from rampgate.cli.status_views import history_view

    client = connect(location)
    try:
        entries = client.history(name, limit, run)
    except UserError as error:
        recent = client.recent_history(name)
        entries = [entry for entry in recent if run in (None, entry.run)][-limit:]
        warn(f"Showing only the lines that status keeps: {error}", "yellow")
    if output == OutputFormat.JSON:
        print_json([entry.dump() for entry in entries])
    else:
        console.print(history_view(entries) if entries else "Nothing has been decided yet.")


@group.command()
def wait(
    name: RolloutName,
    location: Location,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up after so long, such as 2h.")
    ] = None,
    output: Output = OutputFormat.TEXT,
) -> None:
    """Wait for the verdict on the present spec. Exit 0 only on its promotion, or, with
    workloadRef, once the revision of the present template serves everyone."""
    seconds = None if timeout is None else options.parse_seconds("--timeout", timeout)
    client = connect(location)

    def has_verdict(rollout: ObservedRollout) -> bool:
        return _has_ended(rollout) and _is_current(client, rollout)

    last_shown = None
    for rollout in _watch(client, name, has_verdict, seconds):
        status = rollout.status
        position = (status.run, status.reason, status.stage and status.stage.index)
        if output == OutputFormat.TEXT and position != last_shown and _is_current(client, rollout):
            say(status.message)
            last_shown = position
    if output == OutputFormat.JSON:
        print_json(status.public())
    if not has_verdict(rollout):
        warn(f"No verdict after {timeout}." if timeout else "The template has changed again.")
        raise typer.Exit(1)
    raise typer.Exit(0 if _has_succeeded(rollout) else 1)


def _watch(
    client: RolloutClient,
    name: str,
    is_last: Callable[[ObservedRollout], bool],
    seconds: float | None = None,
) -> Iterator[ObservedRollout]:
    """Each new status, up to the last. It rides out a restart."""
    start = time.monotonic()
    rollout = client.get(name)
    yield rollout
    while not is_last(rollout) and (seconds is None or time.monotonic() - start < seconds):
        time.sleep(POLL_SECONDS)
        try:
            latest = client.get(name)
        except Unreachable:
            continue
        if latest != rollout:
            rollout = latest
            yield rollout


def _has_ended(rollout: ObservedRollout) -> bool:
    status = rollout.status
    returned = status.bake is not None and status.bake.returned
    under_way = returned or status.phase in (None, "Progressing", "Holding")
    return rollout.up_to_date and not (under_way or _has_condition(rollout, "Reconciling"))


def _is_current(client: RolloutClient, rollout: ObservedRollout) -> bool:
    try:
        return rollout.up_to_date and client.speaks_of_template(rollout)
    except Unreachable:
        return False


def _has_succeeded(rollout: ObservedRollout) -> bool:
    """The first revision serves with no run, and so does one that a revert returns to."""
    status = rollout.status
    if rollout.template:
        serves = status.template is not None and status.template.revision == status.serving
        return serves and _has_condition(rollout, "Ready")
    return _has_condition(rollout, "Promoted")


def _has_condition(rollout: ObservedRollout, condition: str) -> bool:
    return any(c.type == condition and c.status == "True" for c in rollout.status.conditions)


@group.command()
def dashboard(
    location: Location,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Open at this ModelRollout.")
    ] = None,
    port: Annotated[int, typer.Option(help="Default: any free one.", min=0, max=65535)] = 0,
    browser: Annotated[bool, typer.Option(help="Open a browser too.")] = True,
) -> None:
    """Open the dashboard with your own rights, until Ctrl-C."""
    import asyncio

    client = connect(location)
    with client.admin() as admin:
        # A wrong name or a missing right is told here, and not in a browser.
        call(admin, "GET", client.path(name) if name else "/v1/rollouts")
        then = f"&then=rollouts/{quote(client.namespace)}/{quote(name)}" if name else ""
        asyncio.run(_serve_dashboard(admin, port, then, browser))


async def _serve_dashboard(admin: "httpx.Client", port: int, then: str, browser: bool) -> None:
    from rampgate.app.admin_server import serving_asgi
    from rampgate.listeners import listen
    from rampgate.signals import until_signalled
    from rampgate.web.dashboard.browser_access import create_proxy

    application, entrance = create_proxy(admin)
    with listen(("127.0.0.1", port)) as listener, tempfile.TemporaryDirectory() as folder:
        async with serving_asgi(application, listener) as url:
            link = url + entrance + then
            say(f"The dashboard is at {link}")
            say("That link carries your rights, so keep it to yourself. Ctrl-C ends it.", "dim")
            if browser:
                _open_browser(link, Path(folder))
            await until_signalled()


def _open_browser(link: str, private_folder: Path) -> None:
    """Through a file that only this user can read: anyone can read a browser's command line."""
    import html
    import webbrowser

    page = private_folder / "rampgate.html"
    page.write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">'
    )
    threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()


class ReportFormat(StrEnum):
    MARKDOWN = "markdown"
    HTML = "html"


@group.command()
def report(
    name: RolloutName,
    location: Location,
    run: Annotated[int | None, typer.Option(help="Default: the latest run.", min=1)] = None,
    output: Annotated[
        ReportFormat | None,
        typer.Option("--output", "-o", help="Default: html for a FILE so named, else markdown."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Write it here, not to stdout.")
    ] = None,
) -> None:
    """Write a run's record: hypothesis, plan, effects, overrides and history."""
    if output is None:
        named_html = file is not None and file.suffix.lower() in (".html", ".htm")
        output = ReportFormat.HTML if named_html else ReportFormat.MARKDOWN
    content = connect(location).fetch(name, "/report", format=output.value, run=run).content
    if file is None:
        sys.stdout.buffer.write(content)
        return
    try:
        file.write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from None
