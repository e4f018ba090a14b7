"""`rampgate analyze`, which decides from a logged experiment."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from rampgate.cli import terminal
from rampgate.cli.options import CommandGroup, Output, OutputFormat, YamlFile
from rampgate.cli.terminal import plain, print_json, print_section, print_table, say
from rampgate.errors import UserError
from rampgate.messages.numbers import number
from rampgate.spec.load import read_policy

if TYPE_CHECKING:
    from rampgate.analyze.analysis import Analysis, BacktestLook, TestedMetric

_STYLES = {"won": "green", "clear": "green", "breached": "red", "error": "red", "futile": "yellow"}

group = CommandGroup("From a logged experiment")


@group.command()
def analyze(
    file: YamlFile,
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
    output: Output = OutputFormat.TEXT,
) -> None:
    """Decide from a logged experiment. Exit 0 on promote, and 1 on any other verdict."""
    from rampgate.analyze import analysis
    from rampgate.analyze.experiment_log import LogLayout

    if control.strip() == candidate.strip():
        raise UserError("--control and --candidate are the same; name two arms")
    layout = LogLayout(arm, control, candidate, unit, time, decimal, encoding or "utf-8-sig")
    result = analysis.analyze(read_policy(file, live=False), data, layout, _candidate_share(split))
    if output == OutputFormat.JSON:
        print_json(result.dump())
    else:
        _show_analysis(result)
    raise typer.Exit(0 if result.verdict == "promote" else 1)


def _candidate_share(split: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)[:/]([0-9]{1,9}(?:\.[0-9]+)?)", split.strip())
    control, candidate = map(float, match.groups()) if match else (0, 0)
    if not (control and candidate and 1e-6 < candidate / control < 1e6):
        raise UserError(f"--split: {split} is no split; write control to candidate, as 90:10")
    return candidate / (control + candidate)


def _show_analysis(analysis: "Analysis") -> None:
    say(analysis.message, terminal.DECISION_STYLES[analysis.verdict])
    headings = ["Metric", ">Control", ">Candidate", ">Absolute (interval)", ">Relative", ">p"]
    print_table(headings, map(_metric_row, analysis.metrics))
    ratio = analysis.sample_ratio
    counts = (
        f"\n{ratio.control:,} control and {ratio.candidate:,} candidate units in {analysis.rows:,} "
        f"rows; sample ratio p {ratio.p:.3g}"
    )
    backtest = analysis.replay
    if backtest and backtest.sample_ratio_alarm and ratio.p >= 0.05:
        say(f"{counts}, ALARM on the way, though the whole file fits the split.", "yellow")
    elif ratio.alarm:
        say(f"{counts}, ALARM. If the arms were meant to differ in size, give --split.", "yellow")
    else:
        say(f"{counts}, no alarm.")
    if analysis.method == "sequential":
        say("Intervals allow for any number of looks. p is the classic test's, valid once.", "dim")
    if backtest:
        lines = [f"{_when(backtest.at)}: {backtest.message}"]
        if backtest.sample_ratio_alarm:
            lines.append(f"{_when(backtest.sample_ratio_alarm)}: The sample-ratio alarm rang.")
        print_section(f"Replayed over {backtest.looks} looks", lines)
    print_section("Notes", [f"{m.name}: {m.note}." for m in analysis.metrics if m.note])
    print_section("Warnings", analysis.warnings, "yellow")


def _when(look: "BacktestLook") -> str:
    return f"At {look.time}, after {look.units:,} units ({look.share:.0%})"


def _metric_row(metric: "TestedMetric") -> list[str | Text]:
    is_rate = metric.unit == "rate"

    def level(value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:.2%}" if is_rate else number(value, 4)

    def change(value: float) -> str:
        if is_rate:
            return f"{value * 100:+.2f}"
        return f"+{number(value)}" if value >= 0 else number(value)

    unit = " pp" if is_rate else ""
    difference = "" if metric.difference is None else change(metric.difference) + unit
    interval = f"({' to '.join(map(change, metric.interval))})" if metric.interval else ""
    verdict = plain(metric.verdict, _STYLES.get(metric.verdict, ""))
    return [
        Text.assemble(plain(metric.name, "bold"), "\n  ", verdict),
        level(metric.control.value),
        level(metric.candidate.value),
        Text.assemble(difference, "\n", (interval, "dim")),
        "" if metric.relative is None else f"{metric.relative:+.1%}",
        "" if metric.p is None else _p_value(metric.p),
    ]


def _p_value(p: float) -> str:
    return "<0.0001" if p < 1e-4 else f"{p:.3g}"
