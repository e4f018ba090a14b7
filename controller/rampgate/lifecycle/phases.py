"""A status while it is being decided, and the changes of phase that it can undergo.

    Idle, RolledBack, Stopped, Promoted --begin--> Progressing <--> Holding
    Progressing, Holding --promote--> Promoted     --end--> RolledBack, Stopped, Idle
    Promoted --go_back--> RolledBack, by way of Holding while the earlier version scales up

Only `promote`, `go_back` and `serve` change which version serves. Only `reject` adds to the
rejected identities, and only a retry takes from them.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.base import digest
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import GradualRollback, HistoryEntry, LastEnding, Run, State, Version
from rampgate.spec.status import Phase, Status

JOURNAL_LENGTH = 12
EARLIER_VERSIONS = 10
REJECTED_IDENTITIES = 1000
MESSAGE_LENGTH = 2000


@dataclass(frozen=True, slots=True)
class Obstacle:
    """Why the spec cannot be carried out."""

    reason: str
    message: str


@dataclass(slots=True)
class StatusUpdate:
    snapshot: Snapshot
    status: Status
    state: State
    now: float
    entropy: str
    """Random text, from which a new run takes its id and its salt."""
    obstacle: Obstacle | None = None
    warnings: list[str] = field(default_factory=list)

    def show(self, **changes: Any) -> None:
        self.status = self.status.replace(**changes)

    def keep(self, **changes: Any) -> None:
        self.state = self.state.replace(**changes)

    def note(
        self,
        kind: Literal["transition", "hold", "command"],
        reason: str,
        message: str,
        **details: Any,
    ) -> None:
        """Add a line to the history."""
        serial = self.state.serial + 1
        entry = HistoryEntry(
            id=f"{digest(self.state.key)}-{serial:08}",
            time=self.now,
            run=self.status.run,
            kind=kind,
            phase=self.status.phase or "Idle",
            reason=reason,
            message=message[:MESSAGE_LENGTH],
            **details,
        )
        self.keep(serial=serial, journal=(*self.state.journal, entry)[-JOURNAL_LENGTH:])

    def begin(self, plan: PolicySpec, entrants: list[Version], by_weights: bool) -> None:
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
        self.keep(run=run, rest=None, previews=())
        self.show(run=self.status.run + 1, plan_hash=plan.hash, metrics=(), stage=None)
        names = ", ".join(version.name for version in entrants)
        message = f"Started run {self.status.run}: {names} against {run.control.name}."
        self._turn("Progressing", "RunStarted", message)

    def end(self, phase: Phase, reason: str, message: str, **details: Any) -> None:
        """Leave the serving version to serve alone."""
        run, rest = self.state.run, self.state.rest
        tried = run.entrants if run else rest.tried if rest else ()
        if run:
            self.dismiss(*run.arms[1:])
        self.keep(
            run=None, previews=(), rest=LastEnding(reason=reason, message=message, tried=tried)
        )
        self._turn(phase, reason, message, **details)

    def promote(self, run: Run, reason: str, message: str, hold_back: bool, **details: Any) -> None:
        self.keep(run=run)
        self.serve(run.candidate)
        if hold_back:
            self._turn("Promoted", reason, message, **details)
        else:
            self.end("Promoted", reason, message, **details)

    def roll_back(self, target: Version | None, reason: str, message: str, **details: Any) -> None:
        """End the run, if there is one, and return to `target`, if there is one."""
        if run := self.state.run:
            self.reject(*(run.arms[1:] if run.current.bandit else (run.candidate,)))
        if target:
            self.reject(self.state.serving)
        if target and target.parked_replicas is not None:
            self.keep(returning=GradualRollback(identity=target.identity))
            waiting = f"{message} Waiting for {target.name} to be scaled up."
            self.end("Holding", "ScalingUp", waiting, alert=True, **details)
            return
        if target:
            self.go_back(target)
        self.end("RolledBack", reason, message, alert=True, **details)

    def go_back(self, target: Version) -> None:
        self.dismiss(self.state.serving)
        self.keep(
            serving=target.replace(retired_at=None, parked_replicas=None),
            earlier=tuple(v for v in self.state.earlier if v.identity != target.identity),
            returning=None,
        )

    def serve(self, version: Version) -> None:
        """Let a version succeed the serving one, which a rollback can then return to."""
        earlier = (self.state.serving.replace(retired_at=self.now), *self.state.earlier)
        gone = {version.identity, *self.state.rejected}
        kept = tuple(v for v in earlier if v.identity not in gone)[:EARLIER_VERSIONS]
        self.keep(serving=version, earlier=kept, returning=None)

    def reject(self, *versions: Version) -> None:
        identities = dict.fromkeys((*self.state.rejected, *(v.identity for v in versions)))
        self.keep(rejected=tuple(identities)[-REJECTED_IDENTITIES:])
        if self.state.passthrough and self.is_rejected(self.state.passthrough):
            self.keep(passthrough=None)

    def dismiss(self, *versions: Version) -> None:
        """Have those scaled down whose replicas the user left to Rampgate."""
        sized = (v for v in versions if v.backend.workload and v.backend.workload.replicas)
        self.keep(dismissed=(*self.state.dismissed, *sized))

    def is_rejected(self, version: Version) -> bool:
        """One that was rolled back before its workload existed is rejected with any template."""
        return not {version.identity, version.backend.identity()}.isdisjoint(self.state.rejected)

    def _turn(self, phase: Phase, reason: str, message: str, **details: Any) -> None:
        self.show(phase=phase, reason=reason, message=message)
        self.note("transition", reason, message, **details)
