"""Commands that need no cluster: demo, run and validate."""

import os
from pathlib import Path
from typing import Annotated

import typer

from rampgate.cli import options
from rampgate.cli.options import Format, Output, address
from rampgate.cli.terminal import errors, plain, print_json, say
from rampgate.errors import UserError
from rampgate.spec.compatibility import plan_for

app = typer.Typer()


@app.command(rich_help_panel="Serve")
def demo(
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
    from rampgate.cli.theatre import show
    from rampgate.demo.scenarios import SCENARIOS

    if scenario == "list":
        for name, known in SCENARIOS.items():
            say(f"{name:12} {known.summary}")
        return
    if scenario not in SCENARIOS:
        raise UserError(f"there is no scenario {scenario}; choose from {', '.join(SCENARIOS)}")
    os.environ.setdefault("RAMPGATE_LOG_LEVEL", "warning")  # The router's processes inherit it.
    logs.configure()
    showing = show(SCENARIOS[scenario], address(admin), address(metrics) if metrics else None, keep)
    raise typer.Exit(0 if uvloop.run(showing) else 1)


@app.command(rich_help_panel="Serve")
def run(
    file: options.File,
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
    settings = StandaloneSettings(
        file=file,
        listen=address(listen),
        admin=address(admin),
        database=database,
        config=read_config(config),
        metrics=address(metrics) if metrics else None,
        workers=workers,
        token=os.environ.get("RAMPGATE_TOKEN", "").strip() or None,
        secrets=secrets,
    )

    async def serve() -> None:
        async with standalone(settings) as up:
            logging.getLogger(__name__).info("Serving at %s; admin at %s", up.router, up.admin)
            await until_signalled()

    logs.configure()
    uvloop.run(serve())


@app.command(rich_help_panel="Before a rollout")
def validate(
    files: Annotated[
        list[Path],
        typer.Option("--filename", "-f", metavar="FILE", help="A YAML file. May be repeated."),
    ],
    output: Output = Format.TEXT,
) -> None:
    """Check policies and rollouts. Exit 2 if any would be refused."""
    from rampgate.lifecycle.admission import problems_in
    from rampgate.spec.load import Resources, read_resources

    found, problems = Resources(), []
    for file in files:
        try:
            resources = read_resources(file)
            found = Resources(
                found.policies | resources.policies, found.rollouts | resources.rollouts
            )
        except UserError as error:
            problems += str(error).split("\n")
    problems += problems_in(found)
    hashes = {key.name: plan_for(p).hash for key, p in found.policies.items()}
    if output == Format.JSON:
        rollouts = [key.name for key in found.rollouts]
        print_json(
            {"valid": not problems, "problems": problems, "policies": hashes, "rollouts": rollouts}
        )
    elif problems:
        errors.print(plain("\n".join(problems)))
    else:
        for name, plan_hash in hashes.items():
            say(f"RolloutPolicy {name} is valid (plan {plan_hash}).")
        for key, rollout in found.rollouts.items():
            alone = "" if found.policy_of(key) else f"; its policy {rollout.policy} was not given"
            say(f"ModelRollout {key.name} is valid{alone}.")
    raise typer.Exit(2 if problems else 0)
