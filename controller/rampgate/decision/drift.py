"""The distance between the two models' prediction distributions in shadow."""

from rampgate.decision.context import LookContext, MetricResult
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.messages import numbers as numbers_module
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.distributions import distance_noise, kolmogorov, total_variation
from rampgate.stats.estimate import Estimate
from rampgate.stats.sample_size import LEAST_UNITS


def weigh(
    scene: LookContext, finding: MetricResult, track: MetricSums, units: float, alpha: float
) -> None:
    """A distance is never below 0, so noise alone makes one. Only a distance that is past the
    margin by more than noise can explain is a breach."""
    source, limit = finding.metric.drift, finding.limit
    stable, candidate = (track.histograms.get(arm, {}) for arm in (CONTROL, CANDIDATE))
    values = min(sum(stable.values()), sum(candidate.values()))
    if not (source and limit and values):
        return
    numbers = [{k: n for k, n in h.items() if isinstance(k, int)} for h in (stable, candidate)]
    if source.of == "numbers" and numbers == [stable, candidate]:
        distance, classes = kolmogorov(*numbers), 0
    else:
        distance, classes = total_variation(stable, candidate), len({*stable, *candidate})
    units = min(units or values, values)
    noise = distance_noise(units, classes, alpha)
    estimate = finding.estimate = Estimate(0.0, distance, distance, 0.0, units, units)
    finding.harm, finding.upper, finding.enough = distance, distance + noise, values >= LEAST_UNITS
    finding.verdict = "clear" if finding.enough and finding.upper <= limit.amount else "undecided"
    if distance - noise > limit.amount:
        who = numbers_module.units(scene.plan, units)
        finding.breached(lambda: f"{numbers_module.movement(finding, estimate)} among {who}")
