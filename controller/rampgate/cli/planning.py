"""Commands that need no running rollout: plan, simulate and analyze."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from rampgate.cli.options import File, Format, Output
from rampgate.cli.terminal import errors, print_json
from rampgate.errors import UserError

if TYPE_CHECKING:
    from rampgate.simulate.assumptions import Assumptions
    from rampgate.simulate.distributions import Scenario
    from rampgate.simulate.traffic import TrafficModel
    from rampgate.spec.quantities import Amount

app = typer.Typer()

_USUAL_RATE, _USUAL_UNITS = 600, 100_000
_PANEL = "Before a rollout"
_SERVICE = "What the service is like"


def _about_service(flag: str, help: str, **more: Any) -> object:
    return typer.Option(flag, help=help, rich_help_panel=_SERVICE, **more)


Rate = Annotated[
    float | None, _about_service("--requests-per-minute", "Its traffic.", min=0.001, max=1e9)
]
Units = Annotated[
    int | None,
    _about_service("--units", "How many users it has. Default: expectedUnits.", min=1, max=10**12),
]
Burst = Annotated[
    float, _about_service("--burst", "Requests that a user sends in one go.", min=1, max=10_000)
]
Correlation = Annotated[
    float, _about_service("--correlation", "How alike one user's values are.", min=0, max=0.99)
]
Baselines = Annotated[
    list[str] | None,
    _about_service("--baseline", "A metric's value on stable.", metavar="METRIC=VALUE"),
]
Deviations = Annotated[
    list[str] | None,
    _about_service("--deviation", "A mean's standard deviation.", metavar="METRIC=VALUE"),
]
Coverages = Annotated[
    list[str] | None,
    _about_service("--coverage", "The share of requests with a value.", metavar="METRIC=VALUE"),
]


@app.command(rich_help_panel=_PANEL)
def plan(
    file: File,
    rate: Rate = None,
    units: Units = None,
    burst: Burst = 3,
    correlation: Correlation = 0.1,
    baseline: Baselines = None,
    deviation: Deviations = None,
    coverage: Coverages = None,
    output: Output = Format.TEXT,
) -> None:
    """Say how many units a policy needs and how long it takes. Exit 1 if it cannot pass."""
    from rampgate.cli.offline_views import show_plan
    from rampgate.simulate.plan import forecast

    setting, traffic = _setting(file, baseline, deviation, coverage), None
    units = units or setting.plan.expected_units
    if rate is not None:
        setting, traffic = _with_traffic(setting, rate, units, burst, correlation)
    result = forecast(setting, units, traffic)
    print_json(result.dump()) if output == Format.JSON else show_plan(result)
    raise typer.Exit(int(result.feasible is False))


@app.command(rich_help_panel=_PANEL)
def simulate(
    file: File,
    scenario: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="aa, good, bad, bad:METRIC or incident. Default: all."),
    ] = None,
    change: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=AMOUNT", help="A candidate of your own, as refusals=+1pp."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, max=100_000, help="For each scenario.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")] = 0,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an SVG chart.")] = None,
    rate: Rate = None,
    units: Units = None,
    burst: Burst = 3,
    correlation: Correlation = 0.1,
    baseline: Baselines = None,
    deviation: Deviations = None,
    coverage: Coverages = None,
    output: Output = Format.TEXT,
) -> None:
    """Run a policy many times on made-up traffic, and show how often each verdict comes."""
    from rich.progress import Progress

    from rampgate.cli.offline_views import show_simulation
    from rampgate.simulate import simulation
    from rampgate.simulate.simulation import chart_of

    if chart and (chart.suffix.lower() != ".svg" or not chart.parent.is_dir()):
        raise UserError(f"--chart: {chart} must be a file named *.svg in a folder that exists")
    setting = _setting(file, baseline, deviation, coverage)
    units = units or setting.plan.expected_units
    setting, traffic = _with_traffic(setting, rate, units, burst, correlation)
    scenarios = _scenarios(setting, scenario or [], _amounts("--change", change))
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Simulating", total=runs * len(scenarios))
        result = simulation.simulate(
            setting, traffic, scenarios, runs, seed, lambda done: progress.advance(task, done)
        )
    print_json(result.dump()) if output == Format.JSON else show_simulation(result)
    if chart:
        try:
            chart.write_text(chart_of(result, file.name), encoding="utf-8")
        except OSError as error:
            raise UserError(f"--chart: {chart}: {error.strerror}") from None


@app.command(rich_help_panel="From a logged experiment")
def analyze(
    file: File,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV or JSON Lines file.")],
    arm: Annotated[str, typer.Option(metavar="COLUMN", help="Says which version served a row.")],
    control: Annotated[str, typer.Option(metavar="VALUE", help="The old version there.")],
    candidate: Annotated[str, typer.Option(metavar="VALUE", help="The new version there.")],
    unit: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Who was randomised. Default: each row.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Replay the decision in this order.")
    ] = None,
    split: Annotated[
        str, typer.Option(metavar="CONTROL:CANDIDATE", help="The planned sizes of the arms.")
    ] = "1:1",
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="The decimal mark, if the file leaves it open.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Default: UTF-8.")] = None,
    output: Output = Format.TEXT,
) -> None:
    """Decide from a logged experiment. Exit 0 on promote, and 1 on any other verdict."""
    from rampgate.analyze import analysis
    from rampgate.analyze.experiment_log import LogLayout
    from rampgate.cli.offline_views import show_analysis
    from rampgate.spec.load import read_policy

    if control.strip() == candidate.strip():
        raise UserError("--control and --candidate are the same; name two arms")
    layout = LogLayout(arm, control, candidate, unit, time, decimal, encoding or "utf-8-sig")
    result = analysis.analyze(read_policy(file, live=False), data, layout, _share(split))
    print_json(result.dump()) if output == Format.JSON else show_analysis(result)
    raise typer.Exit(int(result.verdict != "promote"))


def _share(split: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)[:/]([0-9]{1,9}(?:\.[0-9]+)?)", split.strip())
    control, candidate = map(float, match.groups()) if match else (0, 0)
    if not (control and candidate and 1e-6 < candidate / control < 1e6):
        raise UserError(f"--split: {split} is no split; write control to candidate, as 90:10")
    return candidate / (control + candidate)


def _amounts(flag: str, pairs: list[str] | None) -> dict[str, "Amount"]:
    from rampgate.spec.quantities import parse_amount

    amounts = {}
    for pair in pairs or ():
        name, _, amount = pair.rpartition("=")
        if not name:
            raise UserError(f"{flag}: {pair} names no metric; write METRIC=VALUE")
        try:
            amounts[name.strip()] = parse_amount(amount)
        except ValueError as error:
            raise UserError(f"{flag}: {error}") from None
    return amounts


def _setting(file: Path, *pairs: list[str] | None) -> "Assumptions":
    from rampgate.simulate.assumptions import BaselineOptions, assumptions_of
    from rampgate.spec.load import read_policy

    given = BaselineOptions(*map(_amounts, ("--baseline", "--deviation", "--coverage"), pairs))
    return assumptions_of(read_policy(file), given)


def _with_traffic(
    setting: "Assumptions", rate: float | None, units: int | None, burst: float, correlation: float
) -> tuple["Assumptions", "TrafficModel"]:
    from dataclasses import replace

    from rampgate.simulate.traffic import TrafficModel

    assumed, by_request = [], setting.plan.unit.request is not None
    if rate is None:
        assumed.append(f"{_USUAL_RATE} requests a minute (--requests-per-minute)")
    if not (units or by_request):
        assumed.append(f"{_USUAL_UNITS:,} users (--units)")
    units = None if by_request else units or _USUAL_UNITS
    traffic = TrafficModel(rate or _USUAL_RATE, units, burst=burst, correlation=correlation)
    return replace(setting, assumed=(*assumed, *setting.assumed)), traffic


def _scenarios(
    setting: "Assumptions", names: list[str], changes: dict[str, "Amount"]
) -> list["Scenario"]:
    from rampgate.simulate.simulation import custom_scenario, default_scenarios

    usual = default_scenarios(setting)
    chosen = {} if names or changes else {each.name: each for each in usual}
    for name in names:
        key = "aa" if name.lower() == "a/a" else name
        if not (found := {s.name: s for s in usual if key in (s.name, s.name.partition(":")[0])}):
            known = ", ".join(each.name for each in usual)
            raise UserError(f"--scenario: this policy has no {name}; choose from {known}")
        chosen |= found
    return [*chosen.values(), *([custom_scenario(setting, changes)] if changes else [])]
