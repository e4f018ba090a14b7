"""A status while it is being decided, and the changes of phase that it can undergo.

    Idle, RolledBack, Stopped, Promoted --begin--> Progressing <--> Holding
    Progressing, Holding --promote--> Promoted     --end--> RolledBack, Stopped, Idle
    Promoted --go_back--> RolledBack, by way of Holding while the earlier version scales up

Only `promote`, `go_back`, `serve` and `restore` change which version serves. Only `reject` adds to
the rejected versions, and only a retry takes from them. A pause or a veto passes from run to run.
"""

import json
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from rampgate.decision import bake
from rampgate.lifecycle import rejections
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages import lifecycle as messages
from rampgate.spec.base import digest
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.state import (
    CANDIDATE,
    Checkpoint,
    GradualRollback,
    HistoryEntry,
    LastEnding,
    Run,
    State,
    Version,
)
from rampgate.spec.status import Phase, Status

JOURNAL_LENGTH = 12
JOURNAL_BYTES = 65_536
"""A journal is longer only while it has the sole copy of its lines, and then up to this size."""
EARLIER_VERSIONS = 10
WITHDRAWN_VERSIONS = 3
MESSAGE_LENGTH = 2000
RUN_FIELDS = {"phase", "run", "plan_hash", "candidate", "stage", "stages", "metrics"}
"""Those of a status that describe its run."""


class Cause(NamedTuple):
    """Why something happens, as the status and the history say it."""

    reason: Reason
    message: str
    by: str | None = None
    override: bool = False
    alert: bool = False


class Obstacle(NamedTuple):
    """Why the spec cannot be carried out."""

    cause: Cause
    refuses_retry: str | None = None
    """The clause with which a retry is ignored. None if a retry is what ends it."""


@dataclass(slots=True)
class StatusUpdate:
    snapshot: Snapshot
    status: Status
    """Its own `state` is stale until `current` puts the two together."""
    state: State
    now: float
    entropy: str
    """Random text, from which a new run takes its id and its salt."""
    obstacle: Obstacle | None = None
    warnings: list[str] = field(default_factory=list)

    def current(self) -> Status:
        return self.status.replace(state=self.state)

    def set_run(self, run: Run) -> None:
        self.state = self.state.replace(run=run)

    def take_up(self, run: Run) -> None:
        """Make it the run under way, with the pause and the veto that stand."""
        run = run.replace(paused=self.state.paused, veto=self.state.veto)
        self.state = self.state.replace(run=run, paused=False, veto=None)

    def set_holds(self, paused: bool, veto: str | None) -> None:
        if self.state.run:
            self.set_run(self.state.run.replace(paused=paused, veto=veto))
        else:
            self.state = self.state.replace(paused=paused, veto=veto)

    def set_reason(self, cause: Cause) -> None:
        self.status = self.status.replace(reason=cause.reason, message=cause.message)

    def record(self, kind: Literal["transition", "hold", "command"], cause: Cause) -> None:
        """Add a line to the history."""
        serial = self.state.serial + 1
        entry = HistoryEntry(
            id=f"{digest(self.state.key)}-{serial:08}",
            time=self.now,
            run=self.status.run,
            kind=kind,
            phase=self.status.phase or "Idle",
            reason=cause.reason,
            message=cause.message[:MESSAGE_LENGTH],
            by=cause.by,
            override=cause.override,
            alert=cause.alert,
        )
        written = self.snapshot.status.state.serial if self.snapshot.status.state else 0
        journal = _trimmed(
            (*self.state.journal, entry), serial - written, self.snapshot.unstored_lines
        )
        self.state = self.state.replace(serial=serial, journal=journal)

    def begin(self, plan: PolicySpec, entrants: list[Version], by_weights: bool) -> None:
        self.end_bake()
        candidate, *challengers = entrants
        run = Run(
            id=digest([self.entropy, "id", self.status.run]),
            salt=digest([self.entropy, "salt", self.status.run]),
            plan=plan,
            control=self.state.serving,
            candidate=candidate,
            challengers=tuple(challengers),
            entrants=tuple(version.identity for version in entrants),
            by_weights=by_weights,
            started_at=self.now,
        )
        number = max(self.status.run, self.state.runs_begun) + 1
        self.take_up(run)
        self.state = self.state.replace(
            runs_begun=number, rest=None, previews=(), promotion_warnings=None
        )
        self.status = self.status.replace(run=number, plan_hash=plan.hash, metrics=(), stage=None)
        self._enter("Progressing", Cause(Reason.RUN_STARTED, messages.run_started(number, run)))

    def end(self, phase: Phase, cause: Cause) -> None:
        """Leave the serving version to serve alone."""
        ending = LastEnding(reason=cause.reason, message=cause.message, tried=self.state.tried)
        if run := self.state.run:
            # Once its workload is deleted a candidate has this identity, and is no new version.
            bare = (arm.backend.identity() for arm in run.arms[CANDIDATE:])
            ending = ending.replace(tried=tuple(dict.fromkeys((*ending.tried, *bare))))
            self.dismiss(*run.arms[CANDIDATE:])
            self._withdraw(run)
            self.state = self.state.replace(paused=run.paused, veto=run.veto)
        self.state = self.state.replace(run=None, previews=(), rest=ending, bake=None)
        self._enter(phase, cause)

    def give_way(self, cause: Cause | None = None) -> None:
        """End any run with no verdict, so that its candidate may run again."""
        if self.state.run:
            cause = cause or Cause(Reason.SUPERSEDED, messages.gave_way(self.status.run))
            self.end("Promoted" if self.status.phase == "Promoted" else "Idle", cause)
            self.state = self.state.replace(
                rest=LastEnding(reason=cause.reason, message=cause.message)
            )

    def promote(self, run: Run, cause: Cause, run_goes_on: bool) -> None:
        self.set_run(run)
        self.serve(
            run.candidate.replace(promoted_in=self.status.run, promoted_over=self.state.declared)
        )
        self.drop_checkpoints(*self.state.checkpoints)
        if run_goes_on:
            self._enter("Promoted", cause)
        else:
            self.end("Promoted", cause)
            self.state = self.state.replace(bake=bake.begin(run, self.status.metrics, self.now))

    def end_bake(self) -> None:
        """Whoever had an alert from it is told. One that passed quietly leaves no line."""
        watched = self.state.bake
        if watched and (watched.attempt or watched.breach):
            self.record(
                "transition", Cause(Reason.BAKE_ENDED, messages.bake_ended(self.state.serving))
            )
        self.state = self.state.replace(bake=None)

    def roll_back(self, target: Version | None, cause: Cause) -> None:
        """End the run, if there is one, and return to `target`, if there is one."""
        cause = cause._replace(alert=True)
        if run := self.state.run:
            losers = run.arms[CANDIDATE:] if run.current.bandit else (run.candidate,)
            self.reject(*losers, kept=target)
        if target:
            self.reject(self.state.serving, kept=target)
            self.drop_checkpoints(*self.state.checkpoints)
        if target and target.parked_replicas is not None:
            self.state = self.state.replace(returning=GradualRollback(identity=target.identity))
            waiting = messages.awaiting_scale_up(cause.message, target)
            self.end("Holding", cause._replace(reason=Reason.SCALING_UP, message=waiting))
            return
        if target:
            self.go_back(target)
        self.end("RolledBack", cause)

    def go_back(self, target: Version) -> None:
        self.dismiss(self.state.serving)
        self.state = self.state.replace(
            serving=target.replace(retired_at=None, parked_replicas=None),
            earlier=tuple(v for v in self.state.earlier if v.identity != target.identity),
            returning=None,
        )

    def serve(self, version: Version) -> None:
        """Let a version succeed the serving one, which a rollback can then return to."""
        earlier = (self.state.serving.replace(retired_at=self.now), *self.state.earlier)
        gone = {version.identity, *self.state.rejected}
        kept = tuple(v for v in earlier if v.identity not in gone)[:EARLIER_VERSIONS]
        self.state = self.state.replace(serving=version, earlier=kept, returning=None)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Between runs, go on from it. What has served since is nothing to roll back to."""
        before = (v for v in self.state.earlier if (v.retired_at or 0) < checkpoint.time)
        self.state = self.state.replace(
            declared=checkpoint.declared,
            serving=checkpoint.serving,
            earlier=tuple(before),
            bake=checkpoint.bake,
            rest=checkpoint.rest,
            promotion_warnings=checkpoint.promotion_warnings,
            checkpoints=tuple(each for each in self.state.checkpoints if each != checkpoint),
        )
        if checkpoint.run:
            self.take_up(checkpoint.run)
        shown = Status.model_validate(checkpoint.shown)
        self.status = self.status.replace(**{name: getattr(shown, name) for name in RUN_FIELDS})
        message = messages.edit_undone(self.status.run, self.state)
        self._enter(shown.phase or "Idle", Cause(Reason.EDIT_UNDONE, message))

    def drop_checkpoints(self, *checkpoints: Checkpoint) -> None:
        """The candidates whose pods were kept for them are dismissed."""
        for run in filter(None, (checkpoint.run for checkpoint in checkpoints)):
            self.dismiss(*run.arms[CANDIDATE:])
        kept = tuple(each for each in self.state.checkpoints if each not in checkpoints)
        self.state = self.state.replace(checkpoints=kept)

    def reject(self, *versions: Version, kept: Version | None = None) -> None:
        """`kept` is the version that is to serve, if that is not the serving one."""
        if not versions:
            return
        self.state = rejections.with_rejected(self.state, versions, kept or self.state.serving)
        if self.state.passthrough and self.is_rejected(self.state.passthrough):
            self.state = self.state.replace(passthrough=None)

    def dismiss(self, *versions: Version) -> None:
        """Have those scaled down whose replicas the user left to Rampgate."""
        sized = (v for v in versions if v.backend.workload and v.backend.workload.replicas)
        self.state = self.state.replace(dismissed=(*self.state.dismissed, *sized))

    def is_rejected(self, version: Version) -> bool:
        return rejections.is_rejected(self.state, version)

    def _withdraw(self, run: Run) -> None:
        """Remember the candidates that may hold conversations, if their pods are to stay."""
        served = run.arms[CANDIDATE:] if run.share or run.slices else ()
        gone = {version.identity for version in (self.state.serving, *self.state.dismissed)}
        kept: dict[str, Version] = {}
        for version in (*served, *(self.state.withdrawn or ())):
            if version.identity not in gone and not self.is_rejected(version):
                kept.setdefault(version.identity, version)
        self.state = self.state.replace(withdrawn=tuple(kept.values())[:WITHDRAWN_VERSIONS] or None)

    def _enter(self, phase: Phase, cause: Cause) -> None:
        self.status = self.status.replace(phase=phase)
        self.set_reason(cause)
        self.record("transition", cause)


def _trimmed(
    journal: tuple[HistoryEntry, ...], new: int, unstored: int
) -> tuple[HistoryEntry, ...]:
    """It ends in `new` lines of this update, which follow `unstored` lines of earlier ones."""
    sizes = (len(json.dumps(entry.dump())) for entry in journal[::-1][: new + unstored])
    fitting = sum(total <= JOURNAL_BYTES for total in accumulate(sizes))
    return journal[-max(JOURNAL_LENGTH, new, fitting) :]
