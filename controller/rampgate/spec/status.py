"""A ModelRollout's status, and the commands that people leave in it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rampgate.spec.packing import journal_packed
from rampgate.spec.reasons import ReasonField
from rampgate.spec.state import ArmStatus, Message, Record, State

Phase = Literal["Idle", "Progressing", "Holding", "Promoted", "RolledBack", "Stopped"]
MetricVerdict = Literal["waiting", "undecided", "clear", "breached", "won", "futile", "error"]
CommandReason = Annotated[str, Field(max_length=1024)]
CURRENT_STAGE = "currentStage"
"""A field of the resource alone. Its column must be empty between runs, and `stage` is not."""

CommandId = Annotated[str, Field(min_length=1, max_length=64)]
VersionName = Annotated[str, Field(max_length=63)]
CommandOutcome = Literal["applied", "unchanged", "refused", "waiting"]


class Command(Record):
    id: CommandId | None = None
    """Finds its result in `status.results`. A command that is sent again is applied once."""
    reason: CommandReason | None = None
    """Why, for the history."""
    by: Annotated[str, Field(max_length=256)] | None = None
    """Who, for the history."""
    run: int | None = None
    """The run that is meant. `approve`, `retry` and `promote` need it."""
    stage: int | None = None
    """The index of the stage that an `approve` or a `promote` means."""
    version: VersionName | None = None
    """The name of the version that a `rollback` takes out, or that a `retry` tries."""


class Rollback(Command):
    to: VersionName | None = None
    """The name of an earlier version to return to."""
    force: bool | None = None
    """Go ahead though the status says that the version to return to cannot serve."""


class Veto(Command):
    lift: bool = False
    """End the veto."""


class PreviewCommand(Command):
    digest: str = Field(max_length=64)
    """The SHA-256 of a preview token, in hexadecimal."""
    expires: float
    """When the token ends, in seconds since the epoch."""


class CommandSet(Record):
    """Commands that are given together. They apply in this order, the cautious one last."""

    rollback: Rollback | None = None
    """Take the candidate out, or return to an earlier version."""
    resume: Command | None = None
    """End a pause."""
    pause: Command | None = None
    """Keep the run at its present share."""
    veto: Veto | None = None
    """Forbid a promotion."""
    approve: Command | None = None
    """Pass the approval stage that is waiting."""
    preview: PreviewCommand | None = None
    """Let a tester reach the candidate."""
    promote: Command | None = None
    """Promote the candidate, whatever the evidence."""
    retry: Command | None = None
    """Try a version again that was rolled back or stopped."""

    def named(self) -> Iterator[tuple[str, Command]]:
        for name in CommandSet.model_fields:
            if command := getattr(self, name):
                yield name, command


class QueuedCommands(CommandSet):
    refusal: Annotated[str, Field(max_length=1024)] | None = None
    """Why the sender was told that it cannot apply. It waits only to be recorded."""


class Commands(CommandSet):
    """Waiting commands. The controller records each once, then clears it."""

    queue: tuple[QueuedCommands, ...] | None = None
    """Those that came before the others, oldest first. Routers do not read it."""

    def in_order(self) -> Iterator[tuple[str, Command, str | None]]:
        """Each with its name, and any refusal that its sender was given."""
        for queued in self.queue or ():
            yield from ((name, command, queued.refusal) for name, command in queued.named())
        yield from ((name, command, None) for name, command in self.named())

    @property
    def names(self) -> list[str]:
        """Of those that may yet apply."""
        return list(dict.fromkeys(name for name, _, refusal in self.in_order() if not refusal))


class CommandResult(Record):
    id: CommandId | None = None
    """The id that the command was sent with."""
    command: str
    """Which command it was, such as `rollback`."""
    outcome: CommandOutcome
    """`unchanged` is a rollback that found nothing left to take out."""
    message: str
    """What was done, or why not."""


class StageStatus(Record):
    index: int
    """Its place among the stages, from 0."""
    kind: str
    """Such as `shadow` or `canary`."""
    percent: float
    """The share in force: mirrored in a shadow stage, held back in a holdback, else served."""
    progress: float | None = None
    """How much of the stage is behind it, from 0 to 1."""
    seconds_left: float | None = None
    """About how long it still needs, where the traffic allows a guess."""


class BakeStatus(Record):
    ends_at: float
    """In seconds since the epoch. A return to the previous version is seen through first."""
    returned: bool = False
    """After a breach the previous version serves everyone, to show whether it does better."""
    alert: ReasonField | None = None
    """BakeBreached or SharedOutage, until the bake has had time to look again."""


class TemplateStatus(Record):
    name: str
    """The Deployment that `workloadRef` names."""
    generation: int | None = None
    """Its generation, as the rest of this status speaks of it."""
    revision: str | None = None
    """The revision that it and its ConfigMaps make."""


class OutageStatus(Record):
    reason: ReasonField
    """Unavailable, ClientsFailing, FailedOver or Recovering."""
    message: Message
    """What is wrong, and who serves meanwhile."""
    since: float
    """When it began, in seconds since the epoch."""


class RollbackTarget(Record):
    name: str
    """Stable's during a run, and otherwise the previous version's."""
    can_serve: bool
    """False if it is known that it could not."""
    note: str | None = None
    """Why it could not, or what must happen first."""


class Agreement(Record):
    """How a judge's verdicts compare with people's labels."""

    labels: int = 0
    """How many verdicts have been labelled."""
    agreement: float | None = None
    """The share of them on which the judge and the label agree."""
    agreement_interval: tuple[float, ...] | None = None
    """The lowest and highest agreement that the labels allow."""
    kappa: float | None = None
    """Cohen's kappa: 0 is no better than chance, and 1 is perfect."""
    kappa_interval: tuple[float, ...] | None = None
    """The lowest and highest kappa that the labels allow."""
    calibrated: bool = False
    """Whether the judge may decide a run."""


class MetricStatus(Record):
    name: str
    """As in the policy."""
    role: Literal["primary", "guardrail"]
    """Whether it is the primary or a guardrail."""
    verdict: MetricVerdict
    """Its state at the last look."""
    control: ArmStatus = ArmStatus()
    """Its figures on stable."""
    candidate: ArmStatus = ArmStatus()
    """Its figures on the candidate."""
    difference: float | None = None
    """Candidate minus control, in `unit`."""
    relative: float | None = None
    """The difference as a share of the control's value."""
    interval: tuple[float, ...] | None = None
    """The lowest and highest difference that the evidence allows."""
    margin: float | None = None
    """The harm that is allowed, in `unit`."""
    effect: float | None = None
    """The gain that is sought, in `unit`."""
    better: Literal["higher", "lower"] | None = None
    """Which direction is good."""
    unit: Literal["rate", "number"] = "rate"
    """Whether values are shares from 0 to 1. Latency's are the shares of slow requests."""
    note: str | None = None
    """Anything else that a reader needs: latency's percentiles, or why there is no value."""
    judge: Agreement | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit == "rate"


class Condition(Record):
    type: str
    """Ready, Reconciling, Stalled or Promoted."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: ReasonField
    """Its cause, in one word."""
    message: Message = ""
    """Its cause, in a sentence."""
    observed_generation: int
    """The generation of the rollout that it speaks of."""
    last_transition_time: str
    """When `status` last changed."""


class Status(Record):
    outage: OutageStatus | None = None
    """Set while clients are not being answered, or another version stands in to answer them."""
    phase: Phase | None = None
    """Whether a run is under way, or how the last one ended."""
    reason: ReasonField | None = None
    """The cause of the latest decision, in one word."""
    message: Message | None = None
    """That decision in a sentence, with its numbers."""
    warnings: tuple[Message, ...] = ()
    """What needs attention, though it decides nothing."""
    run: int = 0
    """The number of the current or the last run."""
    plan_hash: str | None = None
    """Identifies the copy of the policy by which that run is judged."""
    serving: str | None = None
    """The name of the version that serves outside the experiment."""
    previous: str | None = None
    """The name of the version that served before it."""
    rollback_target: RollbackTarget | None = None
    """The version that a rollback would give everyone to, and whether it could serve them."""
    candidate: str | None = None
    """The name of that run's candidate."""
    stage: StageStatus | None = None
    """Where that run stands, or where it ended."""
    stages: tuple[str, ...] = ()
    """That run's stages, such as `canary 5%`."""
    bake: BakeStatus | None = None
    """Set while the errors guardrails go on acting after a promotion."""
    metrics: tuple[MetricStatus, ...] = ()
    """That run's metrics, at its last look."""
    replicas: int | None = None
    """With `workloadRef`, the pods of the revisions that answer users."""
    selector: str | None = None
    """Selects those pods, for an autoscaler."""
    template: TemplateStatus | None = None
    """With `workloadRef`, the template that was last seen to have settled."""
    observed_generation: int = -1
    """The generation of the rollout that this status speaks of, or -1 for none yet."""
    conditions: tuple[Condition, ...] = ()
    """For `kubectl wait`, Helm, Flux and Argo CD."""
    retryable: str | None = None
    """The name of the version that a retry would try again."""
    commands: Commands | None = None
    results: tuple[CommandResult, ...] | None = None
    """What came of the latest commands, oldest first."""
    state: State | None = None
    """The controller's own record. It is no interface."""

    @property
    def pending(self) -> Commands:
        return self.commands or Commands()

    def is_later_than(self, other: "Status") -> bool:
        """Whether this copy knows of decisions that the other, lost or restored, does not."""
        if not (self.state and other.state):
            return self.state is not None
        return self.state.key == other.state.key and self.state.serial > other.state.serial

    def in_resource(self) -> dict[str, Any]:
        """As a cluster stores it, where `kubectl get` and `kubectl describe` show it to people."""
        fields = self.dump()
        if self.state:
            fields["state"] = journal_packed(fields["state"])
            if run := self.state.run:
                fields[CURRENT_STAGE] = run.current.title
        return fields

    def public(self) -> dict[str, Any]:
        """As shown to people: without `state`, which holds the keys of the hashes."""
        return self.replace(state=None).dump()
