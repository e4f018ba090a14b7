"""The file behind SQLite's connections, which go on using it after it is deleted or replaced, and
go on writing to it when a part of it is corrupt."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import cast

from sqlalchemy import Engine, QueuePool

CHECKED_BYTES = 128 * 2**20
"""No guardrail acts during a check, so in a larger file it is left to reads to find damage."""

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteFile:
    def __init__(self, path: Path, engines: Sequence[Engine]) -> None:
        """The first engine is the one that reads."""
        self._path = path
        self._engines = engines
        self._inode: int | None = None
        """Of the file that the connections have open. None if they must be made anew."""
        self._corruption: str | None = None
        self._corrupt_version: tuple[int, ...] | None = None

    def was_replaced(self) -> bool:
        return self._inode is not None and self._version()[:1] != (self._inode,)

    def note_failure(self, error: BaseException) -> None:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _CORRUPT:
            self._corruption = str(error)
        if code in (*_CORRUPT, sqlite3.SQLITE_READONLY):  # Such a connection stays read-only.
            self._inode = None

    @contextmanager
    def reopening(self) -> Iterator[None]:
        """Around the first transaction, and the first after a failure. Raises OSError to refuse."""
        if self._inode is None or self.was_replaced():
            if any(cast(QueuePool, engine.pool).checkedout() for engine in self._engines):
                raise OSError(self._corruption or "it is being opened again")
            for engine in self._engines:
                engine.dispose()
            self._refuse_if_corrupt()
        yield
        self._inode = self._path.stat().st_ino

    def checkpoint(self) -> None:
        """Copy the log into the file with no writer waiting, as one would if a commit did it."""
        with self._engines[0].connect() as connection:
            driver = cast(sqlite3.Connection, connection.connection.driver_connection)
            driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _refuse_if_corrupt(self) -> None:
        """It is left as it is until someone changes it."""
        version = self._version()
        if self._corrupt_version not in (None, version):
            self._corruption = None
        if not self._corruption and version and 0 < version[1] <= CHECKED_BYTES:
            self._corruption = self._check()
        self._corrupt_version = version if self._corruption else None
        if self._corruption:
            raise OSError(f"{self._corruption}; restore a backup, or move the file away")

    def _check(self) -> str | None:
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as connection:
                [(finding,)] = connection.execute("PRAGMA quick_check(1)")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in _CORRUPT:
                raise
            return str(error)
        return None if finding == "ok" else "database disk image is malformed"

    def _version(self) -> tuple[int, ...]:
        """Empty if there is no file."""
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
