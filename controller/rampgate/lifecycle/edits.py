"""What an edit of the spec, or of a workload, does to the status."""

from rampgate.lifecycle.phases import Obstacle, StatusUpdate
from rampgate.lifecycle.scaling import contenders
from rampgate.lifecycle.versions import identity_of, refreshed, same_backend, version_of
from rampgate.spec.compatibility import plan_for
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import LastEnding, Run, Version


def follow_spec(draft: StatusUpdate, rollout: RolloutSpec) -> None:
    stable = version_of(rollout.stable, rollout, draft.snapshot)
    entrants = entrants_of(draft, rollout)
    if not draft.snapshot.unready:  # Routers may not have the Secrets that new headers name.
        draft.state = refreshed(draft.state, [stable, *entrants])
        _follow_passthrough(draft, rollout)
    _follow_stable(draft, stable)
    _follow_serving_pods(draft)
    if run := draft.state.run:
        # A retry can make a candidate of a rolled-back spec.stable.
        retried = [stable] if stable.identity in run.entrants else []
        _follow_run(draft, run, rollout, entrants + retried)
    _consider(draft, rollout, entrants)
    _follow_policy(draft, rollout)


def entrants_of(draft: StatusUpdate, rollout: RolloutSpec) -> list[Version]:
    backends = (rollout.candidate, *rollout.challengers) if rollout.candidate else ()
    return [version_of(backend, rollout, draft.snapshot) for backend in backends]


def start(draft: StatusUpdate, rollout: RolloutSpec, entrants: list[Version]) -> None:
    """Start a run in place of any other, unless something forbids it."""
    policy, state = draft.snapshot.policy, draft.state
    if draft.obstacle or policy is None or state.returning:
        return
    if state.run:
        message = f"Run {draft.status.run} gave way to a new one."
        draft.end("Promoted" if draft.status.phase == "Promoted" else "Idle", "Superseded", message)
    draft.begin(plan_for(rollout, policy), entrants, rollout.by_weights)


def _follow_stable(draft: StatusUpdate, stable: Version) -> None:
    state = draft.state
    edited = stable.backend.identity() != state.declared
    if same_backend(stable, state.serving):
        draft.keep(declared=stable.backend.identity())
    elif draft.is_rejected(stable):
        draft.keep(declared=stable.backend.identity())
        draft.warnings.append(
            f"spec.stable is {stable.name}, which was rolled back, so {state.serving.name} serves; "
            "put that in spec.stable, or try again with `rampgate retry`."
        )
    elif edited and (waiting := _unready(draft, stable)):
        message = f"{state.serving.name} serves until {stable.name} is ready: {waiting}."
        draft.obstacle = draft.obstacle or Obstacle("StableNotReady", message)
    elif edited:
        draft.keep(declared=stable.backend.identity())
        draft.serve(stable)
        _abandon(draft, "StableChanged", f"{stable.name} serves, as spec.stable now says.")


def _unready(draft: StatusUpdate, version: Version) -> str | None:
    pods = draft.snapshot.pods(version.backend)
    if pods and not pods.ready:
        return pods.problem or "it has no ready pod"
    return draft.snapshot.unready and draft.snapshot.unready.rstrip(".")


def _follow_serving_pods(draft: StatusUpdate) -> None:
    """New pods behind the serving version make a run's control a different model."""
    serving = draft.state.serving
    identity = identity_of(serving.backend, draft.snapshot)
    if identity == serving.identity or draft.state.returning:
        return
    serving, run = serving.replace(identity=identity), draft.state.run
    draft.keep(serving=serving)
    if run and run.entered_at is None:
        draft.keep(run=run.replace(control=serving))
    elif run and draft.status.phase == "Promoted":
        draft.end("Promoted", "HoldbackEnded", f"The holdback ended: {serving.name} has new pods.")
    elif run:
        _abandon(draft, "StableChanged", f"{serving.name} has a new pod template.")


def _follow_passthrough(draft: StatusUpdate, rollout: RolloutSpec) -> None:
    version = rollout.passthrough and version_of(rollout.passthrough, rollout, draft.snapshot)
    if version and draft.is_rejected(version):
        draft.warnings.append(f"spec.passthrough is not used: {version.name} was rolled back.")
        version = None
    draft.keep(passthrough=version)


def _follow_run(
    draft: StatusUpdate, run: Run, rollout: RolloutSpec, entrants: list[Version]
) -> None:
    """End a run whose candidate the spec no longer has. A holdback outlives that."""
    if draft.status.phase == "Promoted":
        return
    if run.by_weights != rollout.by_weights:
        _abandon(draft, "Superseded", f"Run {draft.status.run} ended: spec.traffic.mode changed.")
        return
    gone = [arm for arm in contenders(run) if arm.identity not in {v.identity for v in entrants}]
    arrived = next((v for v in entrants if same_backend(v, run.candidate)), None)
    if gone == [run.candidate] and arrived and run.entered_at is None and not run.challengers:
        # Its workload was created, or changed, before it saw a request.
        if draft.is_rejected(arrived):
            _abandon(draft, "Superseded", f"{arrived.name} is again what was rolled back.")
        else:
            draft.keep(run=run.replace(candidate=arrived, entrants=(arrived.identity,)))
    elif gone and entrants:
        _abandon(draft, "Superseded", f"Run {draft.status.run} ended: {gone[0].name} was replaced.")
    elif gone:
        message = f"Run {draft.status.run} ended: {gone[0].name} was taken out of the spec."
        _abandon(draft, "CandidateRemoved", message)


def _abandon(draft: StatusUpdate, reason: str, message: str) -> None:
    """End with no verdict, so that the same candidate may run again."""
    unfinished = draft.state.run is not None and draft.status.phase != "Promoted"
    draft.end("Idle", reason, message)
    if unfinished:
        draft.keep(rest=LastEnding(reason=reason, message=message))


def _consider(draft: StatusUpdate, rollout: RolloutSpec, entrants: list[Version]) -> None:
    state = draft.state
    tried = state.run.entrants if state.run else state.rest.tried if state.rest else ()
    rivals = [version for version in entrants if not same_backend(version, state.serving)]
    eligible = [version for version in rivals if not draft.is_rejected(version)]
    if any(version.identity not in tried for version in eligible):
        start(draft, rollout, eligible)
    elif not state.run and (barred := [v for v in rivals if v.identity not in tried]):
        message = f"{barred[0].name} was rolled back before; `rampgate retry` tries it again."
        draft.obstacle = draft.obstacle or Obstacle("CandidateRejected", message)
    elif tried and any(v.identity not in tried for v in entrants if v not in rivals):
        draft.warnings.append(
            f"{state.serving.name} serves all traffic, so a change to its pods is not tested; "
            "give the next candidate a name, a workload and a Service of its own."
        )


def _follow_policy(draft: StatusUpdate, rollout: RolloutSpec) -> None:
    run, policy = draft.state.run, draft.snapshot.policy
    if plan := run.plan if run else policy:
        draft.keep(unit=plan.unit, protocol=plan.protocol, match=plan.match)
    if run and policy and plan_for(rollout, policy).hash != run.plan.hash:
        draft.warnings.append(
            "The policy was edited after this run began; the edit applies to the next run."
        )
