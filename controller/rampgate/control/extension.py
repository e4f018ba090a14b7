"""How a feature joins the loop without the loop knowing it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rampgate.evidence.batch import Batch, PreflightCall
from rampgate.evidence.look_context import Evidence
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Status
from rampgate.store.outbox import Notice


@dataclass(frozen=True, slots=True)
class ExtensionContext:
    """What an extension may ask of the loop."""

    runs: Callable[[], Mapping[Key, Run]]
    """The runs under way. Empty on a replica that does not lead."""
    wake: Callable[[Key], None]
    """Ask for a look soon."""


class Extension:
    """Each hook does nothing unless it is overridden. Hooks run on the event loop, and do
    blocking work, such as the store's, in a thread."""

    async def work(self, context: ExtensionContext) -> None:
        """Background work, for as long as the controller runs. Started again if it raises."""

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        """Why this controller cannot run the plan, such as a judge that it does not know."""
        return None

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        """Add to what a look knows. It must not wait for an outside service."""
        return evidence

    async def receive(
        self, key: Key, run: Run, batch: Batch, now: float
    ) -> Sequence[PreflightCall]:
        """See a stored batch, on any replica, and give its router calls to make."""
        return ()

    def notices(self, snapshot: Snapshot, status: Status, entry: HistoryEntry) -> Sequence[Notice]:
        """What to put in the outbox, in one transaction with a new line of the history."""
        return ()

    def observe(self, snapshot: Snapshot, status: Status) -> None:
        """See what a look concluded."""

    def forget(self, key: Key) -> None:
        """The rollout has been deleted."""
