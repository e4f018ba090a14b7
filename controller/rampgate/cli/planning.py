"""Commands that try a policy before a rollout: validate, plan and simulate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rampgate.cli import terminal
from rampgate.cli.options import CommandGroup, Output, OutputFormat, YamlFile
from rampgate.cli.terminal import plain, print_json, print_section, print_table, say, warn
from rampgate.errors import UserError
from rampgate.messages import numbers
from rampgate.spec.load import Resources, read_resources
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import Amount, format_duration, parse_amount, roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key, policy_key, policy_title
from rampgate.spec.rollout import RolloutSpec

if TYPE_CHECKING:
    from rampgate.simulate.assumptions import Assumptions
    from rampgate.simulate.plan import Forecast, StageForecast
    from rampgate.simulate.scenarios import Scenario
    from rampgate.simulate.simulation import Simulation
    from rampgate.simulate.traffic import TrafficModel

DEFAULT_RATE = 600
DEFAULT_UNITS = 100_000

group = CommandGroup("Before a rollout")


@group.command()
def validate(
    files: Annotated[
        list[Path],
        typer.Option("--filename", "-f", metavar="FILE", help="A YAML file. May be repeated."),
    ],
    output: Output = OutputFormat.TEXT,
) -> None:
    """Check policies and rollouts. Exit 2 if any would be refused."""
    from rampgate.lifecycle.admission import problems_in
    from rampgate.metrics.comparable import expected_plan, suits_weights
    from rampgate.simulate.baseline_holds import declared_holds
    from rampgate.spec.compatibility import plan_for

    found = Resources()
    problems = []
    for file in files:
        try:
            more = read_resources(file)
            found = Resources(found.policies | more.policies, found.rollouts | more.rollouts)
        except UserError as error:
            problems += str(error).split("\n")
    problems += problems_in(found)
    hashes = {}
    warnings = []
    lines = []
    for key, policy in found.policies.items():
        rollout = _rollout_of(found, policy)
        run_plan = expected_plan(policy, rollout)
        hashes[key] = shown = run_plan.hash
        if rollout is None and suits_weights(policy):
            shown += f" with mode: weights, and {plan_for(policy).hash} with a router"
        lines.append(f"{policy_title(key)} is valid (plan {shown}).")
        for hold in declared_holds(run_plan).values():
            warnings.append(f"{policy_title(key)}: at its baseline every run holds: {hold}.")
    if output == OutputFormat.JSON:
        print_json(
            {
                "valid": not problems,
                "problems": problems,
                "policies": {key.name: plan for key, plan in hashes.items()},
                "rollouts": [key.name for key in found.rollouts],
            }
            | ({"warnings": warnings} if warnings else {})
        )
    elif problems:
        warn("\n".join(problems))
    else:
        for line in [*lines, *_valid_rollouts(found, hashes)]:
            say(line)
        for line in warnings:
            say(line, "yellow")
    raise typer.Exit(2 if problems else 0)


def _rollout_of(found: Resources, policy: PolicySpec) -> RolloutSpec | None:
    """The first that names the policy."""
    return next((r for key, r in found.rollouts.items() if found.policy_of(key) is policy), None)


def _valid_rollouts(found: Resources, hashes: dict[Key, str]) -> Iterator[str]:
    from rampgate.spec.compatibility import plan_for

    for key, rollout in found.rollouts.items():
        policy = found.policy_of(key)
        if policy is None:
            yield f"ModelRollout {key.name} is valid; {rollout.policy_title} was not given."
        elif (own := plan_for(policy, rollout).hash) != hashes[policy_key(key.namespace, rollout)]:
            yield f"ModelRollout {key.name} is valid (plan {own})."
        else:
            yield f"ModelRollout {key.name} is valid."
        if template := rollout.workload_ref:
            yield (
                f"It needs a cluster, where its Deployment {template.name} is checked; "
                "`rampgate run` cannot serve it."
            )


_option = partial(typer.Option, rich_help_panel="What the service is like")
_by_metric = partial(_option, metavar="METRIC=VALUE")


@dataclass
class ServiceOptions:
    """What `plan` and `simulate` are told of the traffic and of stable."""

    rate: Annotated[
        float | None, _option("--requests-per-minute", help="Its traffic.", min=0.001, max=1e9)
    ] = None
    units: Annotated[
        int | None,
        _option(help="How many users it has. Default: expectedUnits.", min=1, max=10**12),
    ] = None
    burst: Annotated[
        float, _option(help="Requests that a user sends in one go.", min=1, max=10_000)
    ] = 3
    correlation: Annotated[
        float, _option(help="How alike one user's values are.", min=0, max=0.99)
    ] = 0.1
    baseline: Annotated[list[str] | None, _by_metric(help="A metric's value on stable.")] = None
    deviation: Annotated[list[str] | None, _by_metric(help="A mean's standard deviation.")] = None
    coverage: Annotated[
        list[str] | None, _by_metric(help="The share of requests with a value.")
    ] = None

    def assumptions(self, policy_file: Path) -> "Assumptions":
        from rampgate.simulate.assumptions import BaselineOptions, assumptions_of

        given = BaselineOptions(
            _parse_amounts("--baseline", self.baseline),
            _parse_amounts("--deviation", self.deviation),
            _parse_amounts("--coverage", self.coverage),
        )
        found = read_resources(policy_file)
        if len(found.policies) != 1:
            count = len(found.policies)
            raise UserError(
                f"{policy_file}: holds {count} RolloutPolicy resources; give exactly one"
            )
        [policy] = found.policies.values()
        return assumptions_of(policy, given, _rollout_of(found, policy))

    def with_traffic(self, assumptions: "Assumptions") -> tuple["Assumptions", "TrafficModel"]:
        """The traffic, and the assumptions with a line for each default that it took."""
        from rampgate.simulate.traffic import TrafficModel

        assumed = []
        if self.rate is None:
            assumed.append(f"{DEFAULT_RATE} requests a minute (--requests-per-minute)")
        units = self.units or assumptions.plan.expected_units
        if assumptions.plan.unit.request is not None:
            units = None
        elif not units:
            units = DEFAULT_UNITS
            assumed.append(f"{DEFAULT_UNITS:,} users (--units)")
        rate = self.rate or DEFAULT_RATE
        traffic = TrafficModel(rate, units, burst=self.burst, correlation=self.correlation)
        return replace(assumptions, assumed=(*assumed, *assumptions.assumed)), traffic


def _parse_amounts(flag: str, pairs: list[str] | None) -> dict[str, Amount]:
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


@group.command()
def plan(file: YamlFile, service: ServiceOptions, output: Output = OutputFormat.TEXT) -> None:
    """Say how many units a policy needs and how long it takes. Exit 1 if it cannot pass."""
    from rampgate.simulate.plan import forecast

    assumptions = service.assumptions(file)
    traffic = None
    if service.rate is not None:
        assumptions, traffic = service.with_traffic(assumptions)
    result = forecast(assumptions, service.units or assumptions.plan.expected_units, traffic)
    if output == OutputFormat.JSON:
        print_json(result.dump())
    else:
        _show_forecast(result)
    raise typer.Exit(1 if result.feasible is False else 0)


def _show_forecast(forecast: "Forecast") -> None:
    if forecast.feasible is None:
        say(forecast.message, "bold")
    elif forecast.feasible:
        say(forecast.message, "bold yellow" if forecast.advice else "bold green")
    else:
        say(forecast.message, "bold red")
    timed = forecast.stages[0].units is not None
    ends_in_canary = forecast.stages[-1].kind == "canary"
    headings = ["Metric", "Amount"]
    if ends_in_canary:
        headings += [">Units an arm", ">Settled after"] if timed else [">Units an arm"]
    rows = [
        (plain(metric.name, "bold"), metric.meaning, f"{metric.units:,}", _time(metric.seconds))
        for metric in forecast.metrics
    ]
    print_table(headings, rows)
    if timed:
        headings = ["Stage", ">At least", ">Typically", ">Units an arm", "Waits for"]
        print_table(headings, map(_stage_row, forecast.stages))
    terminal.console.print()
    fixed_units = forecast.fixed_units_per_arm
    if forecast.method == "sequential" and fixed_units:
        say(f"A fixed test of the primary would need {fixed_units:,} units an arm.")
    if forecast.per_request and ends_in_canary:
        say("Units an arm are for one request a unit. Units that send more bring that down.")
    for line in forecast.advice:
        say(line, "yellow")
    _show_caveats(forecast.assumed, forecast.not_modelled)


def _stage_row(stage: "StageForecast") -> list[str]:
    start = [f"{stage.kind} {stage.percent:g}%", format_duration(stage.duration)]
    if stage.units is None:
        return [*start, "not reached", "", ""]
    return [*start, _time(stage.seconds), f"{stage.units:,}", ", ".join(stage.limited_by)]


def _time(seconds: float | None) -> str:
    return "never" if seconds is None else roughly(seconds)


def _show_caveats(assumed: Sequence[str], not_modelled: Sequence[str]) -> None:
    print_section("Assumed", assumed)
    print_section("Not modelled", not_modelled, "dim")


@group.command()
def simulate(
    file: YamlFile,
    service: ServiceOptions,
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
    output: Output = OutputFormat.TEXT,
) -> None:
    """Run a policy many times on made-up traffic, and show how often each verdict comes."""
    from rich.progress import Progress

    from rampgate.simulate import simulation

    if chart and (chart.suffix.lower() != ".svg" or not chart.parent.is_dir()):
        raise UserError(f"--chart: {chart} must be a file named *.svg in a folder that exists")
    assumptions, traffic = service.with_traffic(service.assumptions(file))
    scenarios = _choose_scenarios(assumptions, scenario or [], _parse_amounts("--change", change))
    stderr = terminal.errors
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("Simulating", total=runs * len(scenarios))
        advance = partial(progress.advance, task)
        result = simulation.simulate(assumptions, traffic, scenarios, runs, seed, advance)
    warnings = [f"No run can be promoted: {hold}." for hold in assumptions.holds.values()]
    if output == OutputFormat.JSON:
        print_json(result.dump() | ({"warnings": warnings} if warnings else {}))
    else:
        _show_simulation(result)
        print_section("Warnings", warnings, "yellow")
    if chart:
        try:
            chart.write_text(simulation.chart_of(result, file.name), encoding="utf-8")
        except OSError as error:
            raise UserError(f"--chart: {chart}: {error.strerror}") from None


def _choose_scenarios(
    assumptions: "Assumptions", names: list[str], changes: dict[str, Amount]
) -> list["Scenario"]:
    from rampgate.simulate.scenarios import custom_scenario, default_scenarios

    known = {scenario.name: scenario for scenario in default_scenarios(assumptions)}
    if not (names or changes):
        return list(known.values())
    chosen: dict[str, Scenario] = {}
    for name in names:
        wanted = "aa" if name.lower() == "a/a" else name
        matches = [each for each in known if wanted in (each, each.partition(":")[0])]
        if not matches:
            choices = ", ".join(known)
            raise UserError(f"--scenario: this policy has no {name}; choose from {choices}")
        chosen |= {match: known[match] for match in matches}
    custom = [custom_scenario(assumptions, changes)] if changes else []
    return [*chosen.values(), *custom]


def _show_simulation(simulation: "Simulation") -> None:
    say(simulation.summary, "bold")
    rows = []
    late = []
    for result in simulation.scenarios:
        shares = [
            plain(f"{share:.1%}", terminal.DECISION_STYLES[decision] if share >= 0.5 else "")
            for decision, share in result.verdicts.items()
        ]
        exposed = f"{result.units_exposed.median:,.0f} ({result.units_exposed.p90:,.0f})"
        time = f"{roughly(result.seconds.median)} ({roughly(result.seconds.p90)})"
        rows.append([plain(result.scenario, "bold"), *shares, plain(exposed), plain(time)])
        timed_out = result.reasons.get(Reason.DEADLINE_EXCEEDED, 0)
        if timed_out >= 0.05:
            late.append(f"{timed_out:.0%} of {result.scenario}")
    headings = ["Scenario", ">Promoted", ">Rolled back", ">Stopped", ">Users exposed", ">Time"]
    print_table(headings, rows)
    say("\nUsers and time are medians; nine runs in ten stay within the figure in brackets.", "dim")
    print_section("Scenarios", [f"{s.scenario}: {s.description}" for s in simulation.scenarios])
    if late:
        text = f"The deadline ended {numbers.listed(late)} runs; `rampgate plan` says what helps."
        say(f"\n{text}", "yellow")
    _show_caveats(simulation.assumed, simulation.not_modelled)
