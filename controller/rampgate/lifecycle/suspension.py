"""`suspend` is a freeze: no run starts or advances. Guardrails and rollback still act."""

from rampgate.lifecycle.phases import Cause, Obstacle, StatusUpdate
from rampgate.messages import commands as messages
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Version


def is_suspended(update: StatusUpdate) -> bool:
    return update.snapshot.rollout is not None and update.snapshot.rollout.suspend


def follow_suspension(update: StatusUpdate) -> None:
    """Tell the run, whose deadline does not count the time. An invalid spec lifts nothing."""
    run = update.state.run
    if run is None or update.snapshot.rollout is None:
        return
    if is_suspended(update) and run.suspended_at is None:
        update.set_run(run.replace(suspended_at=update.now))
    elif not is_suspended(update) and run.suspended_at is not None:
        waited = run.approval_wait + update.now - run.suspended_at
        update.set_run(run.replace(suspended_at=None, approval_wait=waited))


def keeps_from_starting(candidate: Version) -> Obstacle:
    return Obstacle(
        Cause(Reason.SUSPENDED, messages.run_is_suspended(candidate)), messages.SUSPENDED
    )
