"""Signs that the evidence as a whole is not what the traffic was."""

from rampgate.decision.context import Blocker, LookContext
from rampgate.evidence.batch import HEARTBEAT
from rampgate.evidence.fold import CohortSums
from rampgate.messages import numbers
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.evalues import sample_ratio_alarm

MOST_LOST = 0.01
SILENT_AFTER = 8 * HEARTBEAT
_ALERT_AFTER = 120.0


def coverage_alarms(scene: LookContext) -> list[Blocker]:
    coverage, alarms = scene.evidence.coverage, []
    if coverage.wiped:
        text = "the database has lost this run's evidence, so it needs a rollback and a retry"
        alarms.append(Blocker("EvidenceLost", lambda: text, "alert"))
    if coverage.lost > MOST_LOST * coverage.matched:
        gap = (
            f"the evidence of up to {numbers.counted(coverage.lost, 'request')} is missing, "
            f"over {MOST_LOST:.0%} of the {coverage.matched:,} seen"
        )
        alarms.append(Blocker("EvidenceGap", lambda: gap, "alert"))
    if coverage.last_batch is not None and scene.now - coverage.last_batch > SILENT_AFTER:
        silence = scene.now - coverage.last_batch
        alarms.append(
            Blocker(
                "RoutersSilent",
                lambda: f"no router has reported for {roughly(silence)}",
                "alert" if silence > _ALERT_AFTER else "fault",
            )
        )
    if coverage.backlog:
        alarms.append(Blocker("CatchingUp", lambda: "outcomes are still being counted", "fault"))
    return alarms


def sample_ratio(
    scene: LookContext, ledger: CohortSums | None, split: float = 0.5
) -> list[Blocker]:
    if ledger is None:
        return []
    control, candidate = ledger.enrolled.get(CONTROL, 0), ledger.enrolled.get(CANDIDATE, 0)
    if not sample_ratio_alarm(control, candidate, split):
        return []

    def say() -> str:
        return (
            f"the candidate has {numbers.units(scene.plan, candidate)} and the control "
            f"{control:,.0f}, too far from the planned {split * 100:.3g}:{100 - split * 100:.3g} "
            "for chance, so one arm is losing some"
        )

    return [Blocker("SampleRatioMismatch", say, "alert")]
