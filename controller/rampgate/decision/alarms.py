"""Signs that the evidence as a whole is not what the traffic was."""

from rampgate.evidence.batch import HEARTBEAT
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import (
    CatchingUp,
    EvidenceGap,
    EvidenceLost,
    RoutersSilent,
    SampleRatioMismatch,
)
from rampgate.facts.results import Blocker
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.evalues import sample_ratio_alarm

MOST_LOST = 0.01
SILENT_AFTER = 8 * HEARTBEAT


def coverage(context: LookContext) -> list[Blocker]:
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
    return alarms


def sample_ratio(sums: CohortSums | None, split: float = 0.5) -> list[Blocker]:
    if sums is None:
        return []
    control, candidate = sums.enrolled.get(CONTROL, 0), sums.enrolled.get(CANDIDATE, 0)
    mismatched = sample_ratio_alarm(control, candidate, split)
    return [SampleRatioMismatch(control, candidate, split)] if mismatched else []
