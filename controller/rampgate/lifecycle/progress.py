"""A run that waits for its candidate's pods says why, and ends at `progressDeadline`."""

from rampgate.decision.look import Look
from rampgate.facts.blockers import AwaitingCapacity
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.scaling import contenders, contenders_pods, why_unready
from rampgate.lifecycle.sizing import free_room, sizing_of
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages import capacity as messages
from rampgate.messages.lifecycle import sentence
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CapacityWait, Run


def follow_progress(update: StatusUpdate, seen: Look) -> None:
    """After a look that leaves the run under way. The clock starts again whenever the candidate
    is asked for more pods, or gains a pod or users, so a slow and steady start never runs out."""
    run, snapshot = update.state.run, update.snapshot
    if run is None:
        return
    if not _waits_for_pods(update, run, seen):
        update.set_run(run.replace(capacity_wait=None))
        return
    wait = _with_progress(update, run)
    update.set_run(run.replace(capacity_wait=wait))
    causes = ((version, why_unready(snapshot, version)) for version in contenders(run))
    unready = next(((version, cause) for version, cause in causes if cause), None)
    rollout = snapshot.rollout
    if unready and rollout and update.now - wait.since >= rollout.progress_deadline:
        message = messages.not_ready_in_time(*unready, rollout.progress_deadline, run.control)
        update.end("Stopped", Cause(Reason.PROGRESS_DEADLINE_EXCEEDED, message, alert=True))


def awaited(snapshot: Snapshot, run: Run) -> list[str]:
    """What a run that is short of capacity waits for, as sentences, where no pod has a fault."""
    sizing = sizing_of(snapshot)
    clauses = []
    for version in contenders(run):
        pods = snapshot.pods(version.backend)
        if pods is None:
            clauses.append(why_unready(snapshot, version))
        elif pods.problem or pods.ready < pods.desired:
            continue
        elif sizing and not sizing.replicas:
            clauses.append(messages.SCALED_TO_ZERO)
        elif sizing and not free_room(snapshot, sizing):
            clauses.append(messages.AWAITING_ROOM)
        elif pods.autoscaled and pods.ready:
            clauses.append(messages.AWAITING_AUTOSCALER)
    return [sentence(clause) for clause in clauses if clause]


def _waits_for_pods(update: StatusUpdate, run: Run, seen: Look) -> bool:
    """Not while a person holds the run, or while the pods are needed elsewhere."""
    if run.is_held or update.state.leaving or update.status.phase == "Promoted":
        return False
    has_none = not seen.context.evidence.capacity and (run.wanted or sizing_of(update.snapshot))
    return bool(has_none) or any(isinstance(each, AwaitingCapacity) for each in seen.blockers)


def _with_progress(update: StatusUpdate, run: Run) -> CapacityWait:
    workloads = contenders_pods(update.snapshot, run)
    now = CapacityWait(
        since=update.now,
        desired=sum(pods.desired for pods in workloads),
        ready=sum(pods.ready for pods in workloads),
        share=run.share,
    )
    if (best := run.capacity_wait) is None:
        return now
    if now.desired <= best.desired and now.ready <= best.ready and now.share <= best.share:
        return best
    return now.replace(desired=max(now.desired, best.desired), ready=max(now.ready, best.ready))
