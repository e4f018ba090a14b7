"""Every reason that a status, a line of history, an Event or a notification can give.

The texts are public: people filter and alert on them. docs/reasons.md is made from this file by
`make reference`.
"""

import sys
from enum import IntEnum, StrEnum
from typing import Annotated, Self, cast

from pydantic import WithJsonSchema


class Urgency(IntEnum):
    """How much a reason asks of people. Of several blockers, the lowest gives the run's reason."""

    ALERT = 0
    """Waiting will not end it, so someone must look."""
    PERSON = 1
    """A person was asked, or has said, to wait. Only this outlasts the deadline."""
    FAULT = 2
    """Something is wrong, and may pass by itself."""
    EVIDENCE = 3
    """More traffic will end it."""
    TIME = 4
    """Time alone will end it."""
    NONE = 5


ALERT, PERSON, FAULT, EVIDENCE, TIME, NONE = Urgency


class Reason(StrEnum):
    urgency: Urgency
    """The usual one. A blocker may be more urgent once it has lasted."""
    meaning: str
    remedy: str
    """Empty where there is nothing to do."""

    def __new__(
        cls, text: str, urgency: Urgency = NONE, meaning: str = "", remedy: str = ""
    ) -> Self:
        member = str.__new__(cls, text)
        member._value_ = text
        member.urgency = urgency
        member.meaning = meaning
        member.remedy = remedy
        return member

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """A reason that a later release wrote is kept as it is."""
        if not isinstance(value, str):
            return None
        unknown = cls._new_member_(cls, value)  # type: ignore[attr-defined]
        unknown._name_ = value
        return cast(Self, unknown)

    # fmt: off
    # A run goes on.
    RUN_STARTED = "RunStarted", NONE, "A new candidate has a run."
    EDIT_UNDONE = "EditUndone", NONE, "An edit was undone at once, so things go on as they were."
    STAGE_STARTED = "StageStarted", NONE, "The run has entered a stage."
    STAGE_RUNNING = "StageRunning", TIME, "The stage's duration is not over."
    PREFLIGHT_RUNNING = "PreflightRunning", TIME, "The preflight cases are being run."
    ARM_REMOVED = ("ArmRemoved", ALERT, "An arm of a bandit broke a guardrail, and was taken out.",
        "Take it out of the spec.")

    # A run waits.
    AWAITING_EVIDENCE = ("AwaitingEvidence", EVIDENCE, "A metric needs more units.",
        "Wait. `rampgate plan` says for how long, and which margins would be faster.")
    AWAITING_EVENTS = ("AwaitingEvents", EVIDENCE, "The control has had no event of an outcome.",
        "Check that the application posts the event that the policy names.")
    MEASURING_BASELINE = ("MeasuringBaseline", EVIDENCE, "A margin needs stable's usual value.",
        "Wait, or give the metric a `baseline` or an absolute margin.")
    AWAITING_APPROVAL = ("AwaitingApproval", PERSON, "The run is in an approval stage.",
        "Run `rampgate approve`.")
    PAUSED = "Paused", PERSON, "A person paused the run.", "Run `rampgate resume`."
    VETOED = "Vetoed", PERSON, "A person vetoed the run.", "Run `rampgate veto --lift`."
    SUSPENDED = ("Suspended", PERSON, "The rollout is suspended, so no run starts or advances.",
        "Take `suspend` out of the spec.")
    AWAITING_CAPACITY = ("AwaitingCapacity", FAULT, "The candidate has too few ready pods.",
        "Look at its workload.")
    AWAITING_ROUTING = ("AwaitingRouting", FAULT, "The routers or the route are not ready.",
        "Mend what the message names.")
    CATCHING_UP = "CatchingUp", FAULT, "Outcomes or answers are still being counted.", "Wait."
    ROUTERS_SILENT = ("RoutersSilent", FAULT, "No router is sending evidence.",
        "Check that the routers run, and can reach the controller.")
    STORE_UNAVAILABLE = ("StoreUnavailable", FAULT, "The database is down, so no guardrail acts.",
        "Bring the database back. `rampgate rollback` works without it.")
    QUERY_FAILED = ("QueryFailed", FAULT, "A provider gave an error, no data or old data.",
        "Mend the query, or the provider's entry in the configuration.")
    FEED_SILENT = ("FeedSilent", FAULT, "The application has stopped posting an outcome.",
        "Check that its posts reach the admin API.")
    JUDGE_UNAVAILABLE = ("JudgeUnavailable", FAULT, "The judge is down, or at its daily limit.",
        "Check its endpoint, key and limits.")
    PREFLIGHT_STALLED = ("PreflightStalled", FAULT, "Stable or the judge does not answer a case.",
        "Mend the case, or what does not answer.")
    UNREADABLE_ANSWERS = ("UnreadableAnswers", ALERT, "Too many answers give a metric no value.",
        "Compare the metric's path with the answers in `rampgate captures`.")
    CLIENTS_LEAVING = ("ClientsLeaving", ALERT, "More clients hang up on the candidate.",
        "Check whether it hangs, and roll back if it does.")
    REQUESTS_TURNED_AWAY = ("RequestsTurnedAway", ALERT, "Many requests get a status that is no "
        "answer, and that `errors` does not count.", "Check the candidate's path, model and key.")
    CALLS_UNFINISHED = ("CallsUnfinished", ALERT, "More of the candidate's calls have yet to end.",
        "If it lasts, look for streams that the candidate keeps open and never ends.")
    CONTROL_BROKEN = ("ControlBroken", ALERT, "Stable fails too much to be compared with.",
        "Mend stable. If it always fails so much, give `errors` a `baseline`, or fewer `statuses`.")
    MARGIN_TOO_WIDE = ("MarginTooWide", ALERT, "Even a dead model would be within a margin.",
        "Write the margin that the message gives, or mend the metric, and retry.")
    BASELINE_WRONG = ("BaselineWrong", ALERT, "Stable is so far from `baseline` that the margin "
        "has lost its meaning.", "Mend stable or the metric's `baseline`, and retry.")
    DOMINANT_UNIT = ("DominantUnit", ALERT, "The candidate may be failing one very large unit.",
        "Look at that unit's requests. A shadow stage compares it with itself.")
    WORSE_BY_UNIT = ("WorseByUnit", ALERT, "A guardrail is past its margin by unit, if not by "
        "request.", "Roll back, or say which you mean with the metric's `per`, and retry.")
    OUTCOMES_LATE = ("OutcomesLate", ALERT, "Outcomes that missed their windows could change the "
        "verdict.", "Post each outcome with its `time`, or lengthen the `window`, and retry.")
    ROUTERS_OUTDATED = ("RoutersOutdated", FAULT, "Most of the evidence is from routers of 0.1.0.",
        "Upgrade any routers that you run yourself, and wait for more traffic or retry.")
    LATENCY_SHIFTED = ("LatencyShifted", ALERT, "Stable has moved away from the latency threshold.",
        "Roll back and retry, which measures stable again.")
    JUDGE_UNCALIBRATED = ("JudgeUncalibrated", ALERT, "The primary's judge is not calibrated.",
        "Grade answers with `rampgate review`.")
    BASELINE_UNUSABLE = ("BaselineUnusable", ALERT, "Stable's value leaves no room for a margin.",
        "Give the metric an absolute amount or a `baseline`, and retry.")
    GUARDRAIL_HELD = ("GuardrailHeld", ALERT, "A guardrail whose action is `hold` is breached.",
        "Roll back, or override with `rampgate promote --force`.")
    SAMPLE_RATIO_MISMATCH = ("SampleRatioMismatch", ALERT, "One arm is losing units.",
        "Find what drops them, then roll back and retry.")
    EVIDENCE_GAP = ("EvidenceGap", ALERT, "Routers lost the evidence of over 1% of requests.",
        "Wait for more traffic to outweigh it, or roll back and retry.")
    EVIDENCE_LOST = ("EvidenceLost", ALERT, "The database has lost the run's evidence.",
        "Roll back and retry.")
    UNITS_IN_BOTH_ARMS = ("UnitsInBothArms", ALERT, "In a log, too many units met both models.",
        "Check how units were assigned.")
    LONG_HOLD = ("LongHold", ALERT, "A run has held for longer than a notifier's `longHold`.",
        "See what it waits for with `rampgate status`.")

    # A run ends.
    PROMOTED = "Promoted", NONE, "The candidate passed, and serves everyone."
    FORCED_PROMOTION = "ForcedPromotion", NONE, "A person promoted the candidate with no verdict."
    HOLDBACK_ENDED = "HoldbackEnded", NONE, "The units that were held back have the new version."
    GUARDRAIL_BREACHED = ("GuardrailBreached", ALERT, "A guardrail rolled the candidate back.",
        "Mend the candidate, or take it out of the spec.")
    PREFLIGHT_FAILED = ("PreflightFailed", ALERT, "A case that stable passes has regressed.",
        "Mend the candidate, or the case.")
    MANUAL_ROLLBACK = ("ManualRollback", ALERT, "A person rolled the candidate back.",
        "Take it out of the spec, or run `rampgate retry`.")
    REVERTED = ("Reverted", ALERT, "The spec, or the template, returned to an earlier version.",
        "Nothing. To release the later version again, apply it and run `rampgate retry`.")
    BAKE_BREACHED = ("BakeBreached", ALERT, "A guardrail broke just after the promotion.",
        "Nothing, if the previous version takes over. If it cannot, mend either version.")
    SHARED_OUTAGE = ("SharedOutage", ALERT, "The promoted version and the previous one both fail.",
        "Look for what they both depend on.")
    BAKE_ENDED = "BakeEnded", NONE, "A bake that had alerted is over, and the promotion stands."
    SCALING_UP = ("ScalingUp", ALERT, "A rollback waits for the earlier version's pods.",
        "Look at that workload if the wait lasts.")
    SCALED_UP = "ScaledUp", NONE, "The earlier version has its pods, and the rollback is complete."
    SCALING_DOWN = "ScalingDown", NONE, "An earlier version's workload is being scaled to zero."
    VERSION_FORGOTTEN = ("VersionForgotten", NONE, "Status has no room for its oldest version.",
        "To return to that version, name it in `spec.stable`.")
    NULL_RESULT = "NullResult", NONE, "The primary did not show the effect that was sought."
    INTERLEAVING_LOST = "InterleavingLost", NONE, "Users preferred stable's items."
    SHADOW_PASSED = "ShadowPassed", NONE, "A plan with no canary stage has passed."
    DEADLINE_EXCEEDED = ("DeadlineExceeded", NONE, "The run was undecided at its deadline.",
        "See what would work with `rampgate plan`, and retry.")
    PROGRESS_DEADLINE_EXCEEDED = ("ProgressDeadlineExceeded", ALERT, "Pods were not ready within "
        "`progressDeadline`.", "Mend what the message names, and push again or retry.")
    SUPERSEDED = "Superseded", NONE, "An edit of the spec replaced the run."
    CANDIDATE_REMOVED = "CandidateRemoved", NONE, "The candidate was taken out of the spec."
    STABLE_CHANGED = "StableChanged", NONE, "`spec.stable`, or its pod template, changed."

    ARMS_MIXED = ("ArmsMixed", NONE, "The arms came to share pods, so the run starts again.",
        "Give each version a Service that selects only its own pods.")

    # Clients are not served as they should be.
    UNAVAILABLE = ("Unavailable", ALERT, "The serving version cannot serve and nothing can stand "
        "in, or clients cannot reach a router.", "Bring back what the message names.")
    CLIENTS_FAILING = ("ClientsFailing", ALERT, "Routers see many requests fail.",
        "Mend the version that the message names, or roll back if another would do better.")
    FAILED_OVER = ("FailedOver", ALERT, "A good version stands in for one that cannot serve.",
        "Bring back what the message names, or roll back to stay with the good version.")
    RECOVERING = "Recovering", TIME, "An outage has passed, and ends if it does not come back."
    RECOVERED = "Recovered", NONE, "An outage is over."
    SERVING_DELETED = ("ServingDeleted", NONE, "The serving version was deleted and taken out of "
        "the spec, so an earlier one serves.")
    SERVING_EDITED = ("ServingEdited", ALERT, "The serving version's pod template was edited, with "
        "no run.", "Undo the edit, or accept it with `rampgate promote --force`.")
    REJECTED_PODS_SERVE = ("RejectedPodsServe", ALERT, "The serving version's Service selects pods "
        "that were rolled back.", "Narrow its selector, or remove those pods.")

    # No run can start.
    NO_CANDIDATE = "NoCandidate", NONE, "The spec names no candidate."
    NOT_READY = "NotReady", FAULT, "The rollout cannot take traffic yet.", "See the message."
    STABLE_NOT_READY = ("StableNotReady", FAULT, "A new `spec.stable` cannot serve yet.",
        "Look at its workload.")
    AWAITING_TEMPLATE = ("AwaitingTemplate", TIME, "A change of the template does not count yet.",
        "Nothing, unless the message says that it is paused or cannot be read.")
    INVALID_SPEC = ("InvalidSpec", ALERT, "The rollout or its policy cannot be carried out.",
        "Mend the field that the message names.")
    CANDIDATE_REJECTED = ("CandidateRejected", ALERT, "The candidate was rolled back before.",
        "Take it out of the spec, or run `rampgate retry`.")
    UNREADABLE_STATUS = ("UnreadableStatus", ALERT, "An edit by hand left the status invalid.",
        "Give the command again with `rampgate`.")
    STATUS_REFUSED = ("StatusRefused", ALERT, "The API server refuses the status, so no decision "
        "takes effect.", "Mend what the message names. `rampgate rollback` still moves traffic.")
    LEFT_RUNNING = ("LeftRunning", ALERT, "A deleted rollout's routers still carry its traffic.",
        "Move the clients, and then delete the routers.")

    # A command is recorded.
    ROLLBACK = "Rollback", NONE, "A person asked for a rollback."
    PAUSE = "Pause", NONE, "A person asked for a pause."
    RESUME = "Resume", NONE, "A person ended a pause."
    APPROVE = "Approve", NONE, "A person gave an approval."
    VETO = "Veto", NONE, "A person gave a veto."
    LIFT_VETO = "LiftVeto", NONE, "A person lifted a veto."
    RETRY = "Retry", NONE, "A person asked for a fresh run."
    PROMOTE = "Promote", NONE, "A person asked for a promotion."
    PREVIEW = "Preview", NONE, "A person asked for a tester's token."
    COMMAND_IGNORED = "CommandIgnored", NONE, "A command did not apply.", "See the message."
    # fmt: on


OUTAGE_REASONS = (Reason.UNAVAILABLE, Reason.CLIENTS_FAILING, Reason.FAILED_OVER, Reason.RECOVERED)
"""Those of the lines of history that an outage leaves. They are about no run."""

ReasonField = Annotated[Reason, WithJsonSchema({"type": "string"})]
"""The CRD lists no reasons, so that a release can add one."""


def reference() -> str:
    rows = [f"| `{reason}` | {reason.meaning} | {reason.remedy} |\n" for reason in Reason]
    return (
        "# Reasons\n\nA status, each line of history, each Event and each notification gives one "
        "of these reasons beside its message.\n\n| Reason | Meaning | What to do |\n|---|---|---|\n"
    ) + "".join(rows)


if __name__ == "__main__":
    sys.stdout.write(reference())
