"""A demo as the terminal shows it."""

import time
from collections.abc import AsyncIterator

from rich.live import Live

from rampgate.cli.status_views import STYLES, status_view
from rampgate.cli.terminal import console, plain, say
from rampgate.demo.runner import RunningDemo, start_demo
from rampgate.demo.script import DemoRun, DemoScenario
from rampgate.signals import until_signalled
from rampgate.spec.status import Status


async def show(
    scenario: DemoScenario, admin: tuple[str, int], metrics: tuple[str, int] | None, keep: bool
) -> bool:
    """Whether every act ended as its story says. The verdicts are real, so one may not."""
    say(scenario.summary, "bold")
    say("The models and users are made up. The router, controller and statistics are not.")
    async with start_demo(scenario, admin, metrics) as play:
        say(f"Dashboard: {play.rampgate.admin}")
        lines = [await _act(play, act) for act in scenario.acts]
        console.rule()
        for act, (status, served) in zip(scenario.acts, lines, strict=True):
            merged = ", besides merged lists" * any("interleave" in s for s in status.stages)
            told = f"{status.candidate}: {status.phase}. It answered {served:,} users{merged}."
            surprise = "" if status.phase == act.ending else f" The story expected {act.ending}."
            say(told + surprise, STYLES.get(status.phase or "", ""))
        say(f"{play.crowd.served.total():,} requests were served, and {play.crowd.failed} failed.")
        if keep:
            say(f"Still serving; the dashboard is at {play.rampgate.admin}. Ctrl-C ends it.")
            await until_signalled()
    return [status.phase for status, _ in lines] == [act.ending for act in scenario.acts]


async def _act(play: RunningDemo, act: DemoRun) -> tuple[Status, int]:
    console.print()
    console.rule(plain(act.candidate.name, "bold"), align="left")
    say(f"{act.story}\n")
    statuses = play.perform(act)
    await (_live(play, statuses) if console.is_terminal else _logged(play, statuses))
    return play.status, play.crowd.served[play.status.candidate or ""]


async def _live(play: RunningDemo, statuses: AsyncIterator[Status]) -> None:
    with Live(console=console, refresh_per_second=4) as live:
        async for status in statuses:
            live.update(status_view(play.scenario.name, status))


async def _logged(play: RunningDemo, statuses: AsyncIterator[Status]) -> None:
    start, told = time.monotonic(), None
    async for status in statuses:
        news = status.stage and (status.stage.index, status.stage.percent)
        if news != told and status.state and status.state.run:
            say(f"{time.monotonic() - start:5.1f} s  {status.message}")
            told = news
    console.print()
    console.print(status_view(play.scenario.name, play.status))
