"""Status and history, laid out for a terminal."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich import box
from rich.console import RenderableType, group
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rampgate.cli.client import ObservedRollout
from rampgate.cli.terminal import plain
from rampgate.messages import availability, bake_status, numbers, tables
from rampgate.spec.quantities import roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.state import ArmStatus, HistoryEntry
from rampgate.spec.status import MetricStatus, StageStatus, Status

STYLES = {
    "Progressing": "cyan",
    "Holding": "yellow",
    "Promoted": "green",
    "RolledBack": "red",
    "Stopped": "magenta",
    "clear": "green",
    "won": "green",
    "breached": "red",
    "error": "red",
    "futile": "magenta",
    "waiting": "dim",
}


def list_view(rollouts: Sequence[ObservedRollout], namespaces: bool) -> RenderableType:
    table = _table("NAME", "PHASE", "STAGE", "SERVING", "CANDIDATE", "RUN", "REASON")
    for rollout in rollouts:
        status = rollout.status
        stage = None
        if status.stage and status.stages and status.phase in ("Progressing", "Holding"):
            stage = status.stages[status.stage.index]
        reason = status.reason
        if status.bake:
            left = bake_status.time_left(status.bake, time.time())
            stage = f"bake, {left} left" if left else "bake"
            reason = status.bake.alert or reason
        phase = _styled(status.phase or tables.NOTHING)
        if status.outage:
            phase = plain(availability.label(status.outage), "bold red")
            reason = status.outage.reason
        rest = (stage, status.serving, status.candidate, status.run, reason)
        table.add_row(
            plain(rollout.key if namespaces else rollout.key.name),
            phase,
            *(plain(cell or tables.NOTHING) for cell in rest),
        )
    return table


def history_view(entries: Sequence[HistoryEntry]) -> RenderableType:
    table = _table("TIME (UTC)", "RUN", "PHASE", "WHAT")
    for column in table.columns[:3]:
        column.no_wrap = True
    for entry in entries:
        when = datetime.fromtimestamp(entry.time, UTC).strftime("%Y-%m-%d %H:%M:%S")
        what = plain(entry.message, "bold" if entry.override else "")
        table.add_row(when, str(entry.run), _styled(entry.phase), what)
    return table


@group()
def status_view(name: str, status: Status) -> Iterator[RenderableType]:
    if status.outage:
        yield plain(status.outage.message, "bold red")
    facts = [f"serving {status.serving}"] if status.serving else []
    if status.run:
        facts += [f"run {status.run} of {status.candidate}", f"plan {(status.plan_hash or '')[:8]}"]
    phase = _styled(status.phase or "Not seen by a controller yet")
    yield Text("  ").join([plain(name, "bold"), phase, plain(", ".join(facts), "dim")])
    yield from _notices(status)
    if status.stage:
        yield Text()
        yield _stages(status, status.stage)
        if status.stage.progress is not None:
            yield _progress(status.stage.progress, status.stage.seconds_left)
    if status.metrics:
        yield Text()
        if title := bake_status.metrics_title(status):
            yield plain(title, "dim")
        yield _metrics(status.metrics)
        yield from (plain(line, "dim") for metric in status.metrics for line in _notes(metric))


def _notices(status: Status) -> Iterator[Text]:
    if status.bake and status.bake.alert:
        yield plain(f"{bake_status.headline(status, status.bake)}.", "bold red")
    if message := availability.message_besides(status):
        yield plain(message)
    if status.bake:
        yield plain(bake_status.outlook(status, status.bake, time.time()), "cyan")
    for warning in availability.warnings_besides(status):
        yield plain(f"Warning: {warning}", "yellow")
    if outlook := availability.rollback_note(status):
        yield plain(outlook, "dim")
    if waiting := status.pending.names:
        yield plain(f"Waiting for the controller: {', '.join(waiting)}.", "yellow")


def _notes(metric: MetricStatus) -> Iterator[str]:
    if endings := tables.endings(metric):
        yield f"{metric.name}: how requests ended"
        yield from (f"  {line}" for line in endings)
    if metric.note:
        yield f"{metric.name}: {metric.note}"


def _stages(status: Status, stage: StageStatus) -> Text:
    style = STYLES.get(status.phase or "", "")
    promoted = status.phase == "Promoted" and status.reason != Reason.FORCED_PROMOTION
    failed_bake = bake_status.rolled_back(status)
    if failed_bake:
        mark, style = "✓", "green"
    elif (promoted and stage.progress is None) or status.reason == Reason.SHADOW_PASSED:
        mark = "✓"
    else:
        mark = "✗" if status.phase in ("RolledBack", "Stopped", "Idle") else "▶"
    parts = [plain(f"✓ {title}", "green") for title in status.stages[: stage.index]]
    parts += [plain(f"{mark} {t}", f"bold {style}") for t in status.stages[stage.index :][:1]]
    parts += [plain(f"· {title}", "dim") for title in status.stages[stage.index + 1 :]]
    if failed_bake:
        parts.append(plain("✗ bake", "bold red"))
    return Text("  ").join(parts)


def _progress(progress: float, seconds_left: float | None) -> RenderableType:
    left = f", about {roughly(seconds_left)} left" if seconds_left else ""
    row = Table.grid(padding=(0, 1))
    row.add_row(ProgressBar(1, progress, width=40), f"{progress:.0%} of this stage{left}")
    return row


def _metrics(metrics: Sequence[MetricStatus]) -> RenderableType:
    table = _table("METRIC", "CONTROL", "CANDIDATE", "DIFFERENCE", "INTERVAL", "VERDICT")
    for metric in metrics:
        table.add_row(
            _two_lines(metric.name, metric.role),
            _arm(metric, metric.control),
            _arm(metric, metric.candidate),
            _difference(metric),
            _two_lines(tables.interval(metric), tables.aim(metric)),
            _styled(metric.verdict),
        )
    return table


def _difference(metric: MetricStatus) -> Text:
    if metric.difference is None:
        return _two_lines(tables.NOTHING, "")
    relative = "" if metric.relative is None else f"{metric.relative:+.0%} relative"
    return _two_lines(numbers.change(metric, metric.difference), relative)


def _arm(metric: MetricStatus, arm: ArmStatus) -> Text:
    return _two_lines(tables.value(metric, arm), tables.units(arm))


def _two_lines(first: str, second: str) -> Text:
    return Text("\n").join([plain(first), plain(second, "dim")])


def _styled(word: str) -> Text:
    return plain(word, STYLES.get(word, ""))


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table
