"""A plan, a simulation and an analysis, as a terminal shows them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from rampgate.cli.terminal import console, plain, say
from rampgate.messages import numbers
from rampgate.messages.numbers import number
from rampgate.spec.quantities import format_duration, roughly

if TYPE_CHECKING:
    from rampgate.analyze.analysis import Analysis, TestedMetric
    from rampgate.analyze.backtest import BacktestLook
    from rampgate.simulate.plan import Forecast, StageForecast
    from rampgate.simulate.simulation import Simulation

_STYLES = {
    "promote": "green", "won": "green", "clear": "green",
    "rollback": "red", "breached": "red", "error": "red",
    "hold": "yellow", "stop": "yellow", "futile": "yellow",
}  # fmt: skip


def show_plan(plan: "Forecast") -> None:
    colour = "red" if plan.feasible is False else "yellow" if plan.advice else "green"
    say(plan.message, "bold" if plan.feasible is None else f"bold {colour}")
    timed, judged = plan.stages[0].units is not None, plan.stages[-1].kind == "canary"
    _table(
        ["Metric", "Amount", ">Units an arm", ">Settled after"][: 3 + timed if judged else 2],
        (
            [plain(need.name, "bold"), need.meaning, f"{need.units:,}", _time(need.seconds)]
            for need in plan.metrics
        ),
    )
    if timed:
        _table(
            ["Stage", ">At least", ">Typically", ">Units an arm", "Waits for"],
            map(_stage, plan.stages),
        )
    console.print()
    if plan.method == "sequential" and plan.fixed_units_per_arm:
        say(f"A fixed test of the primary would need {plan.fixed_units_per_arm:,} units an arm.")
    if plan.per_request and judged:
        say("Units an arm are for one request a unit. Units that send more bring that down.")
    for line in plan.advice:
        say(line, "yellow")
    _caveats(plan.assumed, plan.not_modelled)


def _stage(stage: "StageForecast") -> list[str]:
    name = f"{stage.kind} {stage.percent:g}%"
    if stage.units is None:
        return [name, format_duration(stage.duration), "not reached", "", ""]
    waits = ", ".join(stage.limited_by)
    return [name, format_duration(stage.duration), _time(stage.seconds), f"{stage.units:,}", waits]


def _time(seconds: float | None) -> str:
    return "never" if seconds is None else roughly(seconds)


def show_simulation(simulation: "Simulation") -> None:
    say(simulation.summary, "bold")
    rows: list[list[str | Text]] = []
    for each in simulation.scenarios:
        shares = [
            plain(f"{share:.1%}", f"bold {_STYLES[verdict]}" if share >= 0.5 else "")
            for verdict, share in each.verdicts.items()
        ]
        exposed, seconds = each.units_exposed, each.seconds
        rows.append(
            [
                plain(each.scenario, "bold"),
                *shares,
                f"{exposed.median:,.0f} ({exposed.p90:,.0f})",
                f"{roughly(seconds.median)} ({roughly(seconds.p90)})",
            ]
        )
    _table(["Scenario", ">Promoted", ">Rolled back", ">Stopped", ">Users exposed", ">Time"], rows)
    say("\nUsers and time are medians; nine runs in ten stay within the figure in brackets.", "dim")
    _section("Scenarios", [f"{each.scenario}: {each.description}" for each in simulation.scenarios])
    late = [(s.scenario, s.reasons.get("DeadlineExceeded", 0)) for s in simulation.scenarios]
    if worst := [f"{share:.0%} of {name}" for name, share in late if share >= 0.05]:
        text = f"The deadline ended {numbers.listed(worst)} runs; `rampgate plan` says what helps."
        say(f"\n{text}", "yellow")
    _caveats(simulation.assumed, simulation.not_modelled)


def show_analysis(analysis: "Analysis") -> None:
    say(analysis.message, f"bold {_STYLES[analysis.verdict]}")
    headings = ["Metric", ">Control", ">Candidate", ">Absolute (interval)", ">Relative", ">p"]
    _table(headings, map(_metric, analysis.metrics))
    ratio = analysis.sample_ratio
    say(
        f"\n{ratio.control:,} control and {ratio.candidate:,} candidate units in {analysis.rows:,} "
        f"rows; sample ratio p {ratio.p:.3g}, {'ALARM' if ratio.alarm else 'no alarm'}."
        + " If the arms were meant to differ in size, give --split."
        * ratio.alarm,
        "yellow" * ratio.alarm,
    )
    if analysis.method == "sequential":
        say("Intervals allow for any number of looks. p is the classic test's, valid once.", "dim")
    if replay := analysis.replay:
        lines = [f"{_moment(replay.at)}: {replay.message}"]
        if alarm := replay.sample_ratio_alarm:
            lines.append(f"{_moment(alarm)}: The sample-ratio alarm rang.")
        _section(f"Replayed over {replay.looks} looks", lines)
    _section("Notes", [f"{m.name}: {m.note}." for m in analysis.metrics if m.note])
    _section("Warnings", analysis.warnings, "yellow")


def _moment(moment: "BacktestLook") -> str:
    return f"At {moment.time}, after {moment.units:,} units ({moment.share:.0%})"


def _metric(metric: "TestedMetric") -> list[str | Text]:
    def level(value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:.2%}" if metric.unit == "rate" else number(value, 4)

    def change(value: float) -> str:
        if metric.unit == "rate":
            return f"{value * 100:+.2f}"
        return "+" * (value >= 0) + number(value)

    points = " pp" * (metric.unit == "rate")
    difference = "" if metric.difference is None else change(metric.difference) + points
    interval = f"({' to '.join(map(change, metric.interval))})" if metric.interval else ""
    verdict = plain(metric.verdict, _STYLES.get(metric.verdict, ""))
    return [
        Text.assemble(plain(metric.name, "bold"), "\n  ", verdict),
        level(metric.control.value),
        level(metric.candidate.value),
        Text.assemble(difference, "\n", (interval, "dim")),
        "" if metric.relative is None else f"{metric.relative:+.1%}",
        "" if metric.p is None else "<0.0001" if metric.p < 1e-4 else f"{metric.p:.3g}",
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that begins with > is a column of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        figures = heading.startswith(">")
        table.add_column(
            heading.lstrip(">"), justify="right" if figures else "left", overflow="fold"
        )
    for row in rows:
        cells = [cell if isinstance(cell, Text) else plain(cell) for cell in row]
        table.add_row(*cells[: len(headings)])
    console.print()
    console.print(table)


def _section(title: str, lines: Sequence[str], style: str = "") -> None:
    if lines:
        say(f"\n{title}", "bold")
    for line in lines:
        say(f"  {line}", style)


def _caveats(assumed: Sequence[str], not_modelled: Sequence[str]) -> None:
    _section("Assumed", assumed)
    _section("Not modelled", not_modelled, "dim")
