"""What is said as a run starts or ends, a command is obeyed or ignored, and versions change."""

from rampgate.decision.bake import BakeOutcome
from rampgate.messages.numbers import percent, planned_percent
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, BakeBreach, LastEnding, Run, State, Version
from rampgate.spec.status import Command, Rollback, Status

POLICY_EDITED = "The policy was edited after this run began; the edit applies to the next run."

# Why a command is ignored, or a version cannot serve.
ROLLBACK_OUTRANKS = "a rollback outranks it"
NEW_RUN_BEGUN = "a new run has begun since"
NEEDS_REASON = "it overrides the evidence, so it needs a reason"
VETO_STANDS = "a veto stands; lift it first"
NEVER_PROMOTES = "a plan with no canary stage never promotes"
SPEC_INVALID = "the spec is invalid"
STILL_ROLLING_BACK = "a rollback is still under way"
NO_REASON_GIVEN = "no reason given"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def serves(version: Version) -> str:
    return f"{version.name} serves."


def with_last_run(message: str, last: LastEnding) -> str:
    return f"{message}\nThe last run: {last.message}"


def store_unavailable(error: Exception) -> str:
    return f"Holding, with no guardrails, until evidence can be read. {error}."


def run_started(number: int, run: Run) -> str:
    entrants = ", ".join(version.name for version in run.arms[CANDIDATE:])
    return f"Started run {number}: {entrants} against {run.control.name}."


# Commands.


def command_given(reason: Reason, command: Command) -> str:
    return f"{'Lift the veto' if reason == Reason.LIFT_VETO else reason}{_credit(command)}"


def command_ignored(name: str, why: str) -> str:
    return f"Ignored {name}: {why}."


def names_no_run(current: int) -> str:
    return f"it must name the run that it means, such as run: {current}"


def names_another_run(named: int, current: int) -> str:
    return f"it is for run {named}, and this is run {current}"


def no_run(status: Status) -> str:
    return f"no run is under way (the phase is {status.phase})"


def awaits_no_approval(run: Run) -> str:
    return f"the run is in a {run.current.kind} stage, and awaits no approval"


def no_ready_pod(subject: str = "it") -> str:
    return f"{subject} has no ready pod"


def no_other_candidate(serving: Version) -> str:
    return f"{serving.name} serves, and the spec has no other candidate"


def nothing_to_roll_back(rollback: Rollback, serving: Version) -> str:
    if rollback.to in (None, serving.name):
        return f"{serving.name} already serves alone"
    return f"{rollback.to} is no earlier version"


def rolled_back_on_command(rollback: Rollback, state: State, target: Version | None) -> str:
    if target:
        what = f"from {state.serving.name} to {target.name}"
    else:
        assert state.run
        what = f"{state.run.candidate.name} at {planned_percent(state.run.share)}"
    message = f"Rolled back {what} on command{_credit(rollback)}"
    if rollback.to in (None, (target or state.serving).name):
        return message
    return f"{message} {rollback.to} is no earlier version, so {serves(state.serving)}"


def promoted_on_command(run: Run, command: Command) -> str:
    return f"Promoted {run.candidate.name} with no verdict, as an override{_credit(command)}"


def _credit(command: Command) -> str:
    who = f" by {command.by}" if command.by else ""
    why = f": {command.reason.strip().rstrip('.')}" if command.reason else ""
    return f"{who}{why}."


# Edits.


def gave_way(number: int) -> str:
    return f"Run {number} gave way to a new one."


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


def holdback_ended_on_command(run: Run, command: Command) -> str:
    return (
        f"Ended the holdback, so {run.candidate.name} serves everyone, on command{_credit(command)}"
    )
