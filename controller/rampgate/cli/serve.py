"""Commands that serve on this machine, with no cluster: demo and run."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rampgate.cli import options
from rampgate.cli.options import CommandGroup, parse_address
from rampgate.cli.terminal import console, plain, say
from rampgate.errors import UserError
from rampgate.spec.status import Status

if TYPE_CHECKING:
    from rampgate.demo.runner import RunningDemo
    from rampgate.demo.scenarios import DemoRun, DemoScenario

group = CommandGroup("Serve")


@group.command("demo")
def run_demo(
    scenario: Annotated[
        str, typer.Option(metavar="NAME", help="Which story to show; `list` names them.")
    ] = "support-bot",
    admin: options.Admin = "127.0.0.1:0",
    metrics: options.Metrics = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Go on serving afterwards, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch whole rollouts on this machine, with made-up models and users."""
    import uvloop

    from rampgate import logs
    from rampgate.demo.scenarios import SCENARIOS

    if scenario == "list":
        for name, known in SCENARIOS.items():
            say(f"{name:12} {known.summary}")
        return
    if scenario not in SCENARIOS:
        raise UserError(f"there is no scenario {scenario}; choose from {', '.join(SCENARIOS)}")
    os.environ.setdefault("RAMPGATE_LOG_LEVEL", "warning")  # The router's processes inherit it.
    logs.configure()
    addresses = parse_address(admin), parse_address(metrics) if metrics else None
    as_expected = uvloop.run(_show_scenario(SCENARIOS[scenario], *addresses, keep))
    raise typer.Exit(0 if as_expected else 1)


async def _show_scenario(
    scenario: "DemoScenario", admin: tuple[str, int], metrics: tuple[str, int] | None, keep: bool
) -> bool:
    """Whether every run ended as the scenario expects. The decisions are real, so one may not."""
    from rampgate.cli.status_views import STYLES
    from rampgate.demo.runner import start_demo
    from rampgate.signals import until_signalled

    say(scenario.summary, "bold")
    say("The models and users are made up. The router, controller and statistics are not.")
    async with start_demo(scenario, admin, metrics) as demo:
        say(f"Dashboard: {demo.rampgate.admin}")
        as_expected = True
        summary = []
        for run in scenario.runs:
            status = await _show_run(demo, run)
            users = f"{demo.users.served[status.candidate or '']:,} users{scenario.served_note}"
            line = f"{status.candidate}: {status.phase}. It answered {users}."
            if status.phase != run.expected:
                as_expected = False
                line += f" The story expected {run.expected}."
            summary.append((line, STYLES.get(status.phase or "", "")))
        console.rule()
        for line, style in summary:
            say(line, style)
        say(f"{demo.users.served.total():,} requests were served, and {demo.users.failed} failed.")
        if keep:
            say(f"Still serving; the dashboard is at {demo.rampgate.admin}. Ctrl-C ends it.")
            await until_signalled()
    return as_expected


async def _show_run(demo: "RunningDemo", run: "DemoRun") -> Status:
    """Live in a terminal, and elsewhere as a line for each step. Gives the last status."""
    from rich.live import Live

    from rampgate.cli.status_views import status_view

    console.print()
    console.rule(plain(run.candidate.name, "bold"), align="left")
    say(f"{run.description}\n")
    if console.is_terminal:
        with Live(console=console, refresh_per_second=4) as live:
            async for status in demo.roll_out(run):
                live.update(status_view(demo.scenario.name, status))
        return demo.status
    start = time.monotonic()
    last_shown = None
    async for status in demo.roll_out(run):
        position = status.stage and (status.stage.index, status.stage.percent)
        if position != last_shown and status.state and status.state.run:
            say(f"{time.monotonic() - start:5.1f} s  {status.message}")
            last_shown = position
    console.print()
    console.print(status_view(demo.scenario.name, demo.status))
    return demo.status


@group.command("run")
def run_standalone(
    file: options.YamlFile,
    listen: options.Listen = options.DEFAULT_LISTEN,
    admin: options.Admin = options.DEFAULT_ADMIN,
    database: options.Database = options.DEFAULT_DATABASE,
    workers: Annotated[int, typer.Option(help="Router processes.", min=1, max=256)] = 1,
    metrics: options.Metrics = None,
    config: options.ConfigFile = None,
    secrets: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Holds Secrets for headers, as files NAME/KEY."),
    ] = None,
) -> None:
    """Run controller and router for the rollout in a file, and follow edits to it."""
    import logging

    import uvloop

    from rampgate import logs
    from rampgate.app.standalone import StandaloneSettings, standalone
    from rampgate.signals import until_signalled
    from rampgate.spec.config import read_config

    if str(file) == "-":
        raise UserError("run follows edits to its file, so it cannot read standard input")
    logs.configure()
    settings = StandaloneSettings(
        file=file,
        listen=parse_address(listen),
        admin=parse_address(admin),
        database=database,
        config=read_config(config),
        metrics=parse_address(metrics) if metrics else None,
        workers=workers,
        token=os.environ.get("RAMPGATE_TOKEN", "").strip() or None,
        secrets=secrets,
    )

    async def serve() -> None:
        async with standalone(settings) as up:
            logging.getLogger(__name__).info("Serving at %s; admin at %s", up.router, up.admin)
            await until_signalled()

    uvloop.run(serve())
