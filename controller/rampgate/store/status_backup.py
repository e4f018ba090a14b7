"""A copy of each rollout's status, from which a lost one is rebuilt."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Connection, select, update
from sqlmodel import col

from rampgate.spec.resources import Key
from rampgate.spec.status import Status
from rampgate.store.database import Database, Transaction
from rampgate.store.tables import RolloutRow, rollout_id_query

_FILE_BYTES = 2**20
_FILE_CONTENT = TypeAdapter(tuple[Key, Status])


class StatusStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, key: Key, status: Status) -> None:
        with self._database.write(key) as tx:
            _put(tx, status)

    def catch_up(self, key: Key, status: Status) -> None:
        """Save a status that has waited, unless a successor has saved a later one meanwhile."""
        with self._database.write(key) as tx:
            stored = _get(tx.connection, key)
            if not (stored and stored.is_later_than(status)):
                _put(tx, status)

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
    return Status.model_validate_json(text) if text else None


def _put(tx: Transaction, status: Status) -> None:
    _set(tx, status=status.model_dump_json(exclude_none=True))


def _set(tx: Transaction, **values: str | None) -> None:
    tx.connection.execute(update(RolloutRow).where(col(RolloutRow.id) == tx.rollout).values(values))


class StatusBackupFile:
    """Room for one status beside a SQLite file, set aside while the disk still has some. It is
    empty unless it holds a later status than the database does."""

    def __init__(self, database: Path | None) -> None:
        self._path = database and database.with_name(f"{database.name}-status")
        self._empty = False

    def load(self, key: Key) -> Status | None:
        with suppress(OSError, ValidationError):
            text = self._path.read_bytes().partition(b"\0")[0] if self._path else b""
            owner, status = _FILE_CONTENT.validate_json(text)
            return status if owner == key else None
        return None

    def save(self, key: Key, status: Status) -> None:
        self._empty = False
        self._overwrite(_FILE_CONTENT.dump_json((key, status), exclude_none=True) + b"\0")

    def clear(self) -> None:
        self._empty = self._empty or self._overwrite(bytes(_FILE_BYTES))

    def _overwrite(self, data: bytes) -> bool:
        """In place, which needs no free block."""
        if self._path is None:
            return False
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            return False
        return True
