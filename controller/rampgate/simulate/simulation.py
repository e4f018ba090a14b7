"""Many seeded runs of a policy, in worlds where the right verdict is known."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.resources import files
from multiprocessing import get_context
from zlib import crc32

import numpy as np
from jinja2 import Environment, StrictUndefined

from rampgate.errors import UserError
from rampgate.messages import numbers as numbers_module
from rampgate.messages.numbers import number
from rampgate.simulate.assumptions import Assumptions
from rampgate.simulate.distributions import INCIDENT_ERRORS, INCIDENT_SLOWDOWN, Scenario
from rampgate.simulate.simulator import RunResult, Simulator
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.base import Model
from rampgate.spec.metrics import Metric
from rampgate.spec.quantities import Amount, roughly

GOOD_GAIN = 1.5
"""A good candidate gains this many times the primary's effect."""

BAD_HARM = 2.5
"""A bad one is worse by this many margins."""

_CHUNK = 10

_WORTH_PROCESSES = 200


class Spread(Model):
    mean: float
    median: float
    p90: float


class ScenarioResult(Model):
    scenario: str
    description: str
    runs: int
    verdicts: dict[str, float]
    """The shares of the runs that ended in promote, rollback and stop."""
    reasons: dict[str, float]
    units_exposed: Spread
    """Those that the candidate served before the verdict."""
    seconds: Spread


class Simulation(Model):
    seed: int
    requests_per_minute: float
    units: int | None
    scenarios: tuple[ScenarioResult, ...]
    assumed: tuple[str, ...]
    not_modelled: tuple[str, ...]

    @property
    def summary(self) -> str:
        users = f" from {self.units:,} users" if self.units else ""
        rate = number(self.requests_per_minute)
        runs = numbers_module.counted(self.scenarios[0].runs, "run")
        return f"{runs} a scenario, at {rate} requests a minute{users}, seed {self.seed}."


def default_scenarios(setting: Assumptions) -> list[Scenario]:
    plan, primary = setting.plan, setting.plan.primary
    gain = {}
    scenarios = [Scenario("aa", "no difference")]
    if primary and primary.effect:
        gain = {primary.name: setting.worse_by(primary, -GOOD_GAIN)}
        scenarios.append(Scenario("good", _described(setting, gain), gain))
    for metric in plan.metrics:
        if metric.margin:
            harm = {metric.name: setting.worse_by(metric, BAD_HARM)}
            good_but = "good, but " * bool(gain) + _described(setting, harm)
            scenarios.append(Scenario(f"bad:{metric.name}", good_but, gain | harm))
    length = sum(stage.step.duration for stage in plan.stages) or plan.deadline / 4
    description = (
        f"{'good' if gain else 'no difference'}; from {roughly(length / 3)} to "
        f"{roughly(2 * length / 3)} both arms have +{INCIDENT_ERRORS * 100:g} pp errors and "
        f"{INCIDENT_SLOWDOWN:g}x latency"
    )
    return [
        *scenarios,
        Scenario("incident", description, gain, incident=(length / 3, length / 1.5)),
    ]


def custom_scenario(setting: Assumptions, changes: dict[str, Amount]) -> Scenario:
    if unknown := changes.keys() - setting.baselines.keys():
        names = ", ".join(setting.baselines)
        raise UserError(f"--change: {min(unknown)} is no metric here; choose from {names}")
    absolute = {}
    for metric in setting.plan.metrics:
        if amount := changes.get(metric.name):
            baseline = setting.baselines[metric.name].value
            change = absolute[metric.name] = amount.absolute(baseline) or 0.0
            wrong_unit = amount.unit == ("pp" if metric.latency or not metric.is_rate else "ms")
            if wrong_unit or change != setting.possible(metric, change):
                raise UserError(
                    f"--change: {metric.name} cannot change by {amount} from {baseline:g}"
                )
    return Scenario("custom", _described(setting, absolute), absolute)


def _described(setting: Assumptions, changes: dict[str, float]) -> str:
    def one(metric: Metric, change: float) -> str:
        baseline = setting.baselines[metric.name].value
        if metric.latency:
            return f"{metric.name} {change / baseline:+.0%}"
        return f"{metric.name} {numbers_module.change(metric, change)}"

    return ", ".join(one(m, changes[m.name]) for m in setting.plan.metrics if m.name in changes)


def simulate(
    setting: Assumptions,
    traffic: TrafficModel,
    scenarios: Sequence[Scenario],
    runs: int,
    seed: int,
    advance: Callable[[int], None] = lambda done: None,
) -> Simulation:
    """`advance` hears of each few runs as they end."""
    ended: dict[str, list[RunResult]] = {scenario.name: [] for scenario in scenarios}
    simulators = {
        each.name: Simulator(setting, traffic, setting.truths(traffic, each)) for each in scenarios
    }
    for name, some in run_in_parallel(simulators, runs, seed):
        ended[name] += some
        advance(len(some))
    return Simulation(
        seed=seed,
        requests_per_minute=traffic.requests_per_minute,
        units=traffic.units,
        scenarios=tuple(scenario_result(scenario, ended[scenario.name]) for scenario in scenarios),
        assumed=setting.assumed,
        not_modelled=setting.not_modelled,
    )


def run_in_parallel(
    simulators: dict[str, Simulator], runs: int, seed: int
) -> Iterator[tuple[str, list[RunResult]]]:
    """A run's chance comes from the seed, its scenario's name and its number alone, so the result
    depends neither on the other scenarios nor on how many processes share the work."""
    chunks = [range(start, min(start + _CHUNK, runs)) for start in range(0, runs, _CHUNK)]
    jobs = [(name, simulator, chunk) for name, simulator in simulators.items() for chunk in chunks]
    if runs * len(simulators) < _WORTH_PROCESSES:
        yield from map(partial(_some_runs, seed), jobs)
        return
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, 16), get_context("spawn"))
    try:
        yield from pool.map(partial(_some_runs, seed), jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _some_runs(seed: int, job: tuple[str, Simulator, range]) -> tuple[str, list[RunResult]]:
    name, simulator, numbers = job
    chances = (np.random.default_rng([seed, crc32(name.encode()), number]) for number in numbers)
    return name, [simulator.run(chance) for chance in chances]


def scenario_result(scenario: Scenario, ended: Sequence[RunResult]) -> ScenarioResult:
    verdicts, reasons = Counter(e.verdict for e in ended), Counter(e.reason for e in ended)
    return ScenarioResult(
        scenario=scenario.name,
        description=scenario.description,
        runs=len(ended),
        verdicts={v: verdicts[v] / len(ended) for v in ("promote", "rollback", "stop")},
        reasons={reason: count / len(ended) for reason, count in reasons.most_common()},
        units_exposed=_spread([ending.exposed for ending in ended]),
        seconds=_spread([ending.seconds for ending in ended]),
    )


def _spread(values: Sequence[float]) -> Spread:
    median, p90 = np.percentile(values, [50, 90]).tolist()
    return Spread(mean=float(np.mean(values)), median=median, p90=p90)


# A simulation as one SVG picture: verdicts, users exposed and time, for each scenario.


def chart_of(simulation: Simulation, title: str) -> str:
    source = files("rampgate.simulate").joinpath("chart.svg.j2").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        simulation=simulation,
        title="".join(filter(str.isprintable, title)),
        roughly=roughly,
        counted="{:,.0f}".format,
    )
