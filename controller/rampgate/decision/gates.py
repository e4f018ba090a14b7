"""What the evidence, and each metric, must show before a run may go on.

Each function gives what is still missing.
"""

from collections.abc import Iterable, Sequence

from rampgate.decision.evaluate import interval_reach
from rampgate.decision.feasibility import planned_units
from rampgate.evidence.batch import HEARTBEAT
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import (
    CatchingUp,
    EvidenceGap,
    EvidenceLost,
    NoLimit,
    NotCleared,
    NotWon,
    NoValues,
    PastMargin,
    RoutersOutdated,
    RoutersSilent,
    SampleRatioMismatch,
    ScoringBehind,
    TooFewUnits,
)
from rampgate.facts.grounds import Decision, NullResult
from rampgate.facts.results import Blocker, MetricResult
from rampgate.spec.metrics import Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.fixed import sample_ratio_p
from rampgate.stats.sequential import sample_ratio_alarm

MOST_LOST = 0.01
_SAMPLE_RATIO_ALPHA = 0.001

SILENT_AFTER = 8 * HEARTBEAT
MOST_SCORING_DELAY = 2.0


def decisive(results: Iterable[MetricResult]) -> list[MetricResult]:
    """Those that the verdict waits for."""
    return [result for result in results if result.gates or isinstance(result.metric, Primary)]


def unsettled(results: Iterable[MetricResult]) -> list[Blocker]:
    """The verdict: the primary must have won, and no guardrail's harm can be past its margin."""
    return [_unsettled(result) for result in results if result.verdict not in ("clear", "won")]


def _unsettled(result: MetricResult) -> Blocker:
    if blocker := no_numbers(result):
        return blocker
    if result.metric.must_win and not result.enough:
        return TooFewUnits(result)
    if result.limit is None:
        return NoLimit(result)
    if result.metric.must_win:
        return NotWon(result)
    if result.upper <= result.limit.amount:
        return TooFewUnits(result)
    return past_margin(result) or NotCleared(result)


def over_budget(results: Iterable[MetricResult], share: float) -> list[Blocker]:
    """The harm budget: at the next share, harm over all units must stay inside the margin."""
    blockers = []
    for result in results:
        if not result.gates:
            continue
        if blocker := no_numbers(result):
            blockers.append(blocker)
        elif result.enough and result.past_margin:
            blockers.append(PastMargin(result))
        elif result.limit and result.upper * share > result.limit.amount:
            blockers.append(NotCleared(result, share))
    return blockers


def required(results: Sequence[MetricResult], names: Sequence[str]) -> list[Blocker]:
    """A stage's `require`. A breach that only warns has settled its metric too."""
    return unsettled(each for each in results if each.metric.name in names and not each.breach)


def required_early(
    plan: PolicySpec, results: Sequence[MetricResult], names: Sequence[str]
) -> list[Blocker]:
    """The same, before the verdict stage. A fixed primary's one test belongs to that stage, so
    here only its units must have come."""
    primary = plan.primary
    if not (plan.method == "fixed" and primary and primary.must_win and primary.name in names):
        return required(results, names)
    return [*short_of_horizon(plan, results[0]), *required(results[1:], names)]


def short_of_horizon(plan: PolicySpec, primary: MetricResult) -> list[Blocker]:
    """`method: fixed` waits for its planned number of units."""
    planned = planned_units(plan, primary)
    if not (planned and primary.estimate):
        return [no_numbers(primary) or TooFewUnits(primary)]
    return [TooFewUnits(primary, planned)] if primary.estimate.least_units < planned else []


def no_numbers(result: MetricResult) -> Blocker | None:
    """Why the result has no numbers to go by."""
    if result.problem or result.estimate or result.metric.is_threshold:
        return result.problem
    return NoValues(result)


def past_margin(result: MetricResult) -> Blocker | None:
    return PastMargin(result) if result.past_margin else None


def futility(plan: PolicySpec, results: Sequence[MetricResult]) -> Decision | None:
    """The end of a run whose primary will not win."""
    if not results or results[0].verdict != "futile":
        return None
    primary = results[0]
    most_gain = -primary.harm + interval_reach(plan, primary)
    return Decision("stop", Reason.NULL_RESULT, NullResult(primary, most_gain))


def coverage_alarms(context: LookContext) -> list[Blocker]:
    """Signs that the evidence as a whole is not what the traffic was."""
    covered = context.evidence.coverage
    alarms: list[Blocker] = []
    if covered.wiped:
        alarms.append(EvidenceLost())
    if covered.lost > MOST_LOST * covered.matched:
        alarms.append(EvidenceGap(covered.lost, covered.matched, MOST_LOST))
    if covered.last_batch is not None and context.now - covered.last_batch > SILENT_AFTER:
        alarms.append(RoutersSilent(context.now - covered.last_batch))
    if covered.backlog:
        alarms.append(CatchingUp())
    if covered.scoring_delay > MOST_SCORING_DELAY:
        alarms.append(ScoringBehind(covered.scoring_delay))
    if covered.accounted_share < 0.5:
        alarms.append(RoutersOutdated(1 - covered.accounted_share))
    return alarms


def sample_ratio_alarms(
    sums: CohortSums | None, split: float = 0.5, at_horizon: bool = False
) -> list[Blocker]:
    """The alarm allows for any number of looks. A fixed plan's horizon is one look, so there the
    classic test applies, which sees a smaller mismatch."""
    if sums is None:
        return []
    control, candidate = sums.enrolled.get(CONTROL, 0), sums.enrolled.get(CANDIDATE, 0)
    if at_horizon:
        mismatched = sample_ratio_p(control, candidate, split) < _SAMPLE_RATIO_ALPHA
    else:
        mismatched = sample_ratio_alarm(control, candidate, split)
    return [SampleRatioMismatch(control, candidate, split)] if mismatched else []
