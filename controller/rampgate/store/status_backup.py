"""The database's copy of each rollout's status, and what to believe when two copies differ."""

from pydantic import ValidationError
from sqlalchemy import Connection, select, update
from sqlmodel import col

from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.state import CANDIDATE, State
from rampgate.spec.status import Rollback, Status
from rampgate.store.database import Database, StoreUnavailable, Transaction
from rampgate.store.tables import RolloutRow, rollout_id_query

_FOUND_IN_A_COPY = Rollback(
    reason="Another copy of the status has this version rolled back", force=True
)


def merged(own: Status, other: Status | None) -> Status:
    """The later of two copies, with any rollback that only the earlier knows of. Copies part when
    each goes on without the other, as from a restore during an outage. It is `own` itself if
    `other` adds nothing."""
    if not (other and other.state):
        return own
    if not own.state:
        return other
    later, earlier = (other, own) if other.is_later_than(own) else (own, other)
    assert later.state and earlier.state
    rollback = earlier.pending.rollback if earlier.state.serial == later.state.serial else None
    if missed := _missed_rejections(later.state, earlier.state):
        state = later.state.replace(rejected=(*later.state.rejected, *missed))
        in_service = (state.serving, *(state.run.arms[CANDIDATE:] if state.run else ()))
        if any(version.identity in missed for version in in_service):
            rollback = _FOUND_IN_A_COPY
        later = later.replace(state=state)
    if rollback and not later.pending.rollback:
        later = later.replace(commands=later.pending.replace(rollback=rollback))
    return later


def mended(live: Status, copy: Status | None) -> Status:
    """As `merged`, for a status whose commands still wait, whichever of the two is the later."""
    status = merged(live, copy)
    if status is live or (status.pending.rollback and not live.pending.rollback):
        return status
    return status.replace(commands=live.commands)


def _missed_rejections(later: State, earlier: State) -> list[str]:
    """None that the later copy once had, since only a retry takes one away."""
    known = {(entry.id, entry.time) for entry in later.journal}
    oldest = later.journal[0].id if later.journal else ""
    missed_one = later.key != earlier.key or any(
        entry.id >= oldest and (entry.id, entry.time) not in known
        for entry in earlier.journal
        if entry.kind == "transition"
        and (entry.phase == "RolledBack" or entry.reason == Reason.SCALING_UP)
    )
    return [each for each in earlier.rejected if each not in later.rejected] if missed_one else []


class StatusStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def catch_up(self, key: Key, status: Status) -> None:
        """Save a status, unless the stored one knows something that it does not."""
        with self._database.write(key) as tx:
            if merged(status, _get(tx.connection, key)) is status:
                _set(tx, status=status.model_dump_json(exclude_none=True))

    def load(self, key: Key) -> Status | None:
        with self._database.read() as connection:
            return _get(connection, key)

    def forget(self, key: Key) -> None:
        """A later rollout of this name sees nothing of this one. Pruning frees the space."""
        with self._database.write(key) as tx:
            _set(tx, name=None, status=None)


def _get(connection: Connection, key: Key) -> Status | None:
    query = select(col(RolloutRow.status)).where(col(RolloutRow.id) == rollout_id_query(key))
    text = connection.scalar(query)
    try:
        return Status.model_validate_json(text) if text else None
    except ValidationError:
        raise StoreUnavailable(
            f"The database's copy of the status of {key} cannot be read; "
            "if a later release wrote it, run that, and otherwise restore a backup"
        ) from None


def _set(tx: Transaction, **values: str | None) -> None:
    tx.connection.execute(update(RolloutRow).where(col(RolloutRow.id) == tx.rollout).values(values))
