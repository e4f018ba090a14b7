"""What is said as a run starts or ends, and versions change."""

from rampgate.decision.bake import BakeOutcome
from rampgate.messages.numbers import percent
from rampgate.spec.state import CANDIDATE, BakeBreach, LastEnding, Run, State, Version

POLICY_EDITED = "The policy was edited after this run began; the edit applies to the next run."


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def serves(version: Version) -> str:
    return f"{version.name} serves."


def no_ready_pod(subject: str = "it") -> str:
    return f"{subject} has no ready pod"


def with_last_run(message: str, last: LastEnding) -> str:
    return f"{message}\nThe last run: {last.message}"


def store_unavailable(error: Exception) -> str:
    return f"Holding, with no guardrails, until evidence can be read. {error}."


def status_refused(error: Exception) -> str:
    return f"The status cannot be written, so traffic stays as it is, with no guardrails: {error}"


def run_started(number: int, run: Run) -> str:
    entrants = ", ".join(version.name for version in run.arms[CANDIDATE:])
    return f"Started run {number}: {entrants} against {run.control.name}."


# Edits.


def gave_way(number: int) -> str:
    return f"Run {number} gave way to a new one."


def edit_undone(number: int, state: State) -> str:
    if state.run:
        return f"The edit was undone, so run {number} goes on where it was."
    return f"The edit was undone, so {state.serving.name} serves as before."


def goes_on_when_ready(name: str) -> str:
    return f"The edit was undone. Things go on as they were once {name} has its pods."


def version_forgotten(version: Version) -> str:
    return f"Status has no room for {version.name}, so a rollback cannot return to it."


def traffic_mode_changed(number: int) -> str:
    return f"Run {number} ended: spec.traffic.mode changed."


def candidate_gone(number: int, gone: Version, replaced: bool) -> str:
    what = "was replaced" if replaced else "was taken out of the spec"
    return f"Run {number} ended: {gone.name} {what}."


def rejected_again(version: Version) -> str:
    return f"{version.name} is again what was rolled back."


def rejected_before(version: Version) -> str:
    return f"{version.name} was rolled back before; `rampgate retry` tries it again."


def stable_rejected(stable: Version, serving: Version) -> str:
    return (
        f"spec.stable is {stable.name}, which was rolled back, so {serving.name} serves; "
        "put that in spec.stable, or try again with `rampgate retry`."
    )


def passthrough_rejected(version: Version) -> str:
    return f"spec.passthrough is not used: {version.name} was rolled back."


def stable_not_ready(stable: Version, serving: Version, cause: str) -> str:
    return f"{serving.name} serves until {stable.name} is ready: {cause}"


def stable_changed(stable: Version) -> str:
    return f"{stable.name} serves, as spec.stable now says."


def new_pod_template(serving: Version) -> str:
    return f"{serving.name} has a new pod template."


def holdback_lost_its_pods(serving: Version) -> str:
    return f"The holdback ended: {serving.name} has new pods."


def keeps_embeddings(version: Version) -> str:
    return (
        f"{version.name} served before /embeddings left the default match, so it still gets those "
        "requests, with its own body and address. A version that follows it will not: list the "
        "paths that you mean in the policy's match.paths."
    )


def untested_pods(serving: Version) -> str:
    return (
        f"{serving.name} serves all traffic, so a change to its pods is not tested; "
        "give the next candidate a name, a workload and a Service of its own."
    )


# Scaling.


def scaling_down(version: Version) -> str:
    return f"Scaling {version.name} to zero; a rollback will scale it up first."


def awaiting_scale_up(message: str, target: Version) -> str:
    return f"{message} Waiting for {target.name} to be scaled up."


def scaling_up(target: Version, ready: int, needed: int, problem: str | None) -> str:
    progress = problem or f"{ready} of {needed} pods are ready"
    return f"Rolling back to {target.name}, and waiting for it to scale up: {progress}."


def scaled_up(serving: Version, target: Version) -> str:
    return f"Rolled back from {serving.name} to {target.name}, now scaled up."


# The bake.


def bake_message(outcome: BakeOutcome, breach: BakeBreach, promoted: str, previous: str) -> str:
    what = "requests that clients gave up on" if breach.abandoned else breach.metric
    rose = f"{what} rose from {percent(breach.usual)} in the run to {percent(breach.seen)}"
    return {
        "suspected": f"Returning everyone to {previous}, to see whether it does better: {rose}.",
        "confirmed": f"Rolled back from {promoted} to {previous} after its promotion: {rose}.",
        "shared": f"{promoted} serves again, since {previous} failed just as much: {rose}.",
        "unattended": f"{promoted} goes on serving, though {rose} after its promotion.",
    }[outcome]


def bake_ended(serving: Version) -> str:
    return f"The bake is over. {serving.name} serves, and no guardrail watches it any longer."
