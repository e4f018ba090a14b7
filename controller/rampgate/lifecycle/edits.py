"""What an edit of the spec, or of a workload, does to the status."""

from rampgate.lifecycle import checkpoints, revisions
from rampgate.lifecycle.availability import why_unavailable
from rampgate.lifecycle.phases import Cause, Obstacle, StatusUpdate
from rampgate.lifecycle.reverts import follow_revert
from rampgate.lifecycle.scaling import contenders
from rampgate.lifecycle.snapshot import (
    Snapshot,
    as_deployed,
    entrants_of,
    refreshed,
    same_backend,
    version_of,
)
from rampgate.lifecycle.suspension import is_suspended, keeps_from_starting
from rampgate.messages import lifecycle as messages
from rampgate.messages.revisions import serves_untested, template_returned
from rampgate.spec.base import digest
from rampgate.spec.compatibility import plan_for
from rampgate.spec.reasons import Reason
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import LastEnding, Run, Version


def follow_spec(update: StatusUpdate) -> None:
    """While a template is unknown or still changing, the versions stay as they are."""
    revisions.note_template(update)
    if not (rollout := revisions.follow_serving(update)):
        return
    found = update.snapshot.revisions
    if found is None or found.wanted:
        stable, entrants = _declared_versions(update, rollout)
        # Release 0.1.0 rejected a version by its identity alone.
        update.reject(*(v for v in (stable, *entrants) if v.identity in update.state.rejected))
        # Which revision is stable changes with no edit.
        named = [stable, *entrants][-1:] if found else [stable, *entrants]
        spec = digest([rollout.by_weights, [version.identity for version in named]])
        if not checkpoints.checkpoint_of(update.state, spec):
            follow_revert(update, stable, entrants)
        with checkpoints.undoable(update, spec):
            rollout = revisions.follow_serving(update) or rollout
            _follow_versions(update, rollout, *_declared_versions(update, rollout))
    _follow_policy(update, rollout)


def _declared_versions(update: StatusUpdate, rollout: RolloutSpec) -> tuple[Version, list[Version]]:
    snapshot = update.snapshot
    return version_of(rollout.stable, rollout, snapshot), entrants_of(rollout, snapshot)


def _follow_versions(
    update: StatusUpdate, rollout: RolloutSpec, stable: Version, entrants: list[Version]
) -> None:
    if not update.snapshot.unready:  # Routers may not have the Secrets that new headers name.
        update.state = refreshed(update.state, [stable, *entrants])
        _follow_passthrough(update, rollout)
    _follow_stable(update, stable)
    _follow_serving_pods(update)
    if run := update.state.run:
        # A retry can make a candidate of a rolled-back spec.stable.
        retried = [stable] if stable.identity in run.entrants else []
        _follow_run(update, run, rollout, entrants + retried)
    _follow_candidates(update, rollout, entrants)


def start_run(update: StatusUpdate, rollout: RolloutSpec, entrants: list[Version]) -> None:
    """Start a run in place of any other, unless something forbids it."""
    policy = update.snapshot.policy
    if update.obstacle or policy is None or update.state.returning:
        return
    if update.state.bake and update.state.bake.breach:
        return  # It must first be known which version is fit to be the control.
    if is_suspended(update):
        update.obstacle = keeps_from_starting(entrants[0])
        return
    update.give_way()
    update.begin(plan_for(policy, rollout), entrants, rollout.by_weights)


def _follow_stable(update: StatusUpdate, stable: Version) -> None:
    serving = update.state.serving
    declared = stable.backend.identity()
    if same_backend(stable, serving):
        update.state = update.state.replace(declared=declared)
    elif update.is_rejected(stable):
        update.state = update.state.replace(declared=declared)
        update.warnings.append(messages.stable_rejected(stable, serving))
    elif declared == update.state.declared:
        return
    elif unready := _unready(update.snapshot, stable):
        clause = messages.stable_not_ready(stable, serving, unready)
        obstacle = Obstacle(Cause(Reason.STABLE_NOT_READY, f"{clause}."), clause)
        update.obstacle = update.obstacle or obstacle
    else:
        update.state = update.state.replace(declared=declared)
        tested = stable.identity in update.state.tried
        found = update.snapshot.revisions
        is_first = found and revisions.never_served(found, update.state)
        update.serve(stable.replace(promoted_in=update.status.run if tested else None))
        if is_first:  # What it replaces is nothing to roll back to.
            update.state = update.state.replace(earlier=())
        message = serves_untested(stable) if found else messages.stable_changed(stable)
        _abandon(update, Reason.STABLE_CHANGED, message)


def _unready(snapshot: Snapshot, version: Version) -> str | None:
    pods = snapshot.pods(version.backend)
    if pods and not pods.ready:
        return pods.problem or messages.no_ready_pod()
    state = snapshot.status.state
    if state and state.starting and state.why_unavailable(state.serving):
        return snapshot.unready  # Nothing is lost, and `adopt` may have yet to make its Service.
    return why_unavailable(snapshot, version) or snapshot.unready


def _follow_serving_pods(update: StatusUpdate) -> None:
    """New pods behind the serving version make a run's control a different model."""
    deployed = as_deployed(update.state.serving.backend, update.snapshot)
    if deployed.identity == update.state.serving.identity or update.state.returning:
        return
    serving = update.state.serving.replace(identity=deployed.identity, template=deployed.template)
    update.state = update.state.replace(serving=serving)
    run = update.state.run
    if run and run.entered_at is None:
        update.set_run(run.replace(control=serving))
    elif run and update.status.phase == "Promoted":
        message = messages.holdback_lost_its_pods(serving)
        update.end("Promoted", Cause(Reason.HOLDBACK_ENDED, message))
    elif run:
        _abandon(update, Reason.STABLE_CHANGED, messages.new_pod_template(serving))


def _follow_passthrough(update: StatusUpdate, rollout: RolloutSpec) -> None:
    backend = rollout.passthrough
    version = version_of(backend, rollout, update.snapshot) if backend else None
    if version and update.is_rejected(version):
        update.warnings.append(messages.passthrough_rejected(version))
        version = None
    update.state = update.state.replace(passthrough=version)


def _follow_run(
    update: StatusUpdate, run: Run, rollout: RolloutSpec, entrants: list[Version]
) -> None:
    """End a run whose candidate the spec no longer has. A holdback outlives that."""
    if update.status.phase == "Promoted":
        return
    if run.by_weights != rollout.by_weights:
        _abandon(update, Reason.SUPERSEDED, messages.traffic_mode_changed(update.status.run))
        return
    gone = [arm for arm in contenders(run) if arm.identity not in {v.identity for v in entrants}]
    arrived = next((v for v in entrants if same_backend(v, run.candidate)), None)
    if gone == [run.candidate] and arrived and run.entered_at is None and not run.challengers:
        # Its workload was created, or changed, before it saw a request.
        if update.is_rejected(arrived):
            _abandon(update, Reason.SUPERSEDED, messages.rejected_again(arrived))
        else:
            update.set_run(
                run.replace(candidate=arrived, entrants=(arrived.identity,), capacity_wait=None)
            )
    elif gone and update.snapshot.revisions and _names_only_serving(update, rollout):
        message = template_returned(update.status.run, update.state.serving)
        _abandon(update, Reason.CANDIDATE_REMOVED, message)
    elif gone:
        message = messages.candidate_gone(update.status.run, gone[0], replaced=bool(entrants))
        _abandon(update, Reason.SUPERSEDED if entrants else Reason.CANDIDATE_REMOVED, message)


def _names_only_serving(update: StatusUpdate, rollout: RolloutSpec) -> bool:
    return rollout.candidate is None and rollout.stable.name == update.state.serving.name


def _abandon(update: StatusUpdate, reason: Reason, message: str) -> None:
    """End with no verdict, so that the same candidate may run again."""
    unfinished = update.state.run is not None and update.status.phase != "Promoted"
    update.end("Idle", Cause(reason, message))
    if unfinished:
        update.state = update.state.replace(rest=LastEnding(reason=reason, message=message))


def _follow_candidates(update: StatusUpdate, rollout: RolloutSpec, entrants: list[Version]) -> None:
    state = update.state
    rivals = [version for version in entrants if not same_backend(version, state.serving)]
    eligible = [version for version in rivals if not update.is_rejected(version)]
    untried = [version for version in entrants if version.identity not in state.tried]
    barred = [version for version in untried if version in rivals]
    if any(version in untried for version in eligible):
        start_run(update, rollout, eligible)
    elif barred and not state.run:
        cause = Cause(Reason.CANDIDATE_REJECTED, messages.rejected_before(barred[0]))
        update.obstacle = update.obstacle or Obstacle(cause)
    elif state.tried and any(version not in rivals for version in untried):
        update.warnings.append(messages.untested_pods(state.serving))


def _follow_policy(update: StatusUpdate, rollout: RolloutSpec) -> None:
    run, policy = update.state.run, update.snapshot.policy
    plan = run.plan if run else policy
    if plan:
        update.state = update.state.replace(
            unit=plan.unit, protocol=plan.protocol, match=plan.match
        )
    if run and policy and plan_for(policy, rollout).hash != run.plan.hash:
        update.warnings.append(messages.POLICY_EDITED)
    state = update.state
    default_match = state.protocol == "openai" and not (state.match.paths or rollout.by_weights)
    if default_match and not state.serving.skips_embeddings:
        update.warnings.append(messages.keeps_embeddings(state.serving))
