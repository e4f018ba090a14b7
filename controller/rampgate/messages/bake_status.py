"""What every screen says of a promotion that is baking."""

from rampgate.spec.quantities import roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.status import BakeStatus, Status

ALERTS = (Reason.BAKE_BREACHED, Reason.SHARED_OUTAGE)


def label(bake: BakeStatus) -> str:
    if bake.returned:
        return "Returned"
    if bake.alert == Reason.SHARED_OUTAGE:
        return "Shared outage"
    return "Bake breached" if bake.alert else "Baking"


def time_left(bake: BakeStatus, now: float) -> str | None:
    """None where evidence, and not the clock, will end it."""
    return roughly(bake.ends_at - now) if bake.ends_at > now and not bake.returned else None


def headline(status: Status, bake: BakeStatus) -> str:
    if bake.returned:
        return f"{status.candidate} broke a guardrail; {status.serving} serves everyone for now"
    if bake.alert == Reason.SHARED_OUTAGE:
        return f"{status.serving} serves everyone and is failing, as {status.previous} did too"
    if bake.alert:
        return f"{status.serving} broke a guardrail, and still serves everyone"
    return f"{status.serving} was promoted and serves everyone"


def outlook(status: Status, bake: BakeStatus, now: float) -> str:
    """What will happen next, and when."""
    if bake.returned:
        return (
            f"If {status.serving} does better, {status.candidate} is rolled back. "
            f"If it fails just as much, {status.candidate} serves again."
        )
    left = time_left(bake, now)
    until = f"for about {left} more" if left else "until the controller has seen enough of it"
    return f"Baking {until}: the errors guardrails go on watching {status.serving}."


def rolled_back(status: Status) -> bool:
    """Whether a bake ended the promotion. A breach in the run would show among its metrics."""
    finished = status.stage is not None and status.stage.index == len(status.stages) - 1
    unbreached = all(metric.verdict != "breached" for metric in status.metrics)
    return status.reason == Reason.GUARDRAIL_BREACHED and finished and unbreached


def metrics_title(status: Status) -> str | None:
    """Where the metrics are older than what the status says, and might seem to deny it."""
    return "Metrics at the promotion" if status.bake or rolled_back(status) else None
