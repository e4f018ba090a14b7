"""What is said as a command is obeyed, refused or left waiting."""

from rampgate.messages.numbers import planned_percent
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Run, State, Version
from rampgate.spec.status import Command, Rollback, Status

# Why a command is ignored.
ROLLBACK_OUTRANKS = "a rollback outranks it"
NEW_RUN_BEGUN = "a new run has begun since"
NEEDS_REASON = "it overrides the evidence, so it needs a reason"
SUSPENDED = "the rollout is suspended until spec.suspend is taken out"
VETO_STANDS = "a veto stands; lift it first"
NEVER_PROMOTES = "a plan with no canary stage never promotes"
SPEC_INVALID = "the spec is invalid"
STILL_ROLLING_BACK = "a rollback is still under way"
NO_REASON_GIVEN = "no reason given"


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


def no_other_candidate(serving: Version) -> str:
    return f"{serving.name} serves, and the spec has no other candidate"


def names_another_stage(named: int, run: Run) -> str:
    return (
        f"it is for the stage at index {named}, and the run is at {run.stage} ({run.current.title})"
    )


def names_another_version(named: str | None, current: str) -> str:
    return f"it is for {named}, and the spec now names {current}"


def rollback_is_stale(rollback: Rollback, status: Status) -> str:
    if rollback.run is not None and rollback.run != status.run:
        return (
            f"{names_another_run(rollback.run, status.run)}; look again, and repeat it if need be"
        )
    return f"it is for {rollback.version}, which it would not take out; {status.serving} serves"


def no_such_version(name: str, choices: list[str]) -> str:
    return f"{name} is no earlier version" + (
        f"; choose from {', '.join(choices)}" if choices else ""
    )


def target_cannot_serve(target: Version, cause: str | None, others: list[str]) -> str:
    to_another = f"return to {' or '.join(others)} with --to, " if others else ""
    return (
        f"{target.name} cannot serve, as {cause}. You can {to_another}bring {target.name} back "
        "first, or roll back all the same with --force"
    )


def nothing_to_roll_back(rollback: Rollback, state: State) -> str:
    if state.returning_to and rollback.to in (None, state.returning_to.name):
        return f"the return to {state.returning_to.name} is already under way"
    if rollback.to in (None, state.serving.name):
        return f"{state.serving.name} already serves alone"
    return no_such_version(str(rollback.to), [])


def command_waits(name: str) -> str:
    return f"The controller has not answered; {name} waits in status."


def queue_is_full(length: int) -> str:
    return f"{length} commands already wait for the controller; only a rollback can join them"


def standing_holds(state: State) -> list[str]:
    """Between runs. During one, its own message says so."""
    veto = f"A veto stands ({state.veto}), so the next run holds until `rampgate veto --lift`."
    pause = "A pause stands, so the next run holds until `rampgate resume`."
    return [
        text for text, stands in ((veto, state.veto is not None), (pause, state.paused)) if stands
    ]


def rolled_back_on_command(rollback: Rollback, state: State, target: Version | None) -> str:
    if target:
        what = f"from {state.serving.name} to {target.name}"
    else:
        assert state.run
        what = f"{state.run.candidate.name} at {planned_percent(state.run.share)}"
    message = f"Rolled back {what} on command{_credit(rollback)}"
    if rollback.to in (None, (target or state.serving).name):
        return message
    return f"{message} {rollback.to} is no earlier version, so {state.serving.name} serves."


def promoted_on_command(run: Run, command: Command) -> str:
    return f"Promoted {run.candidate.name} with no verdict, as an override{_credit(command)}"


def _credit(command: Command) -> str:
    who = f" by {command.by}" if command.by else ""
    why = f": {command.reason.strip().rstrip('.')}" if command.reason else ""
    return f"{who}{why}."


def holdback_ended_on_command(run: Run, command: Command) -> str:
    return (
        f"Ended the holdback, so {run.candidate.name} serves everyone, on command{_credit(command)}"
    )


def run_is_suspended(candidate: Version) -> str:
    return f"{candidate.name} waits for its run: {SUSPENDED}."
