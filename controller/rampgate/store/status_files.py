"""The files in which `rampgate run` keeps its status, so that no fault of the database loses it.

One is beside the rollout's file, where a start from any directory finds it, or in the user's state
folder if that cannot be written. Another is beside a SQLite database, which may be on the only
volume that lasts. A file holds the key and the status, a NUL, its `_Origin`, and spare NULs.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from rampgate.errors import UserError
from rampgate.spec.base import digest
from rampgate.spec.resources import Key
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

SPARE_BYTES = 65_536
"""Room for the status to grow by a rollback, after the disk has filled."""


class _Origin(NamedTuple):
    """Two paths in hexadecimal, since a path need not be text."""

    file: str = ""
    database: str = ""


class SavedStatus(NamedTuple):
    key: Key
    status: Status
    of_this_file: bool
    """False beside a database that another rollout's file has used."""
    database: Path | None
    """The SQLite file that was in use, unless the rollout's file has moved since."""


_STATUS = TypeAdapter(tuple[Key, Status])
_ORIGIN = TypeAdapter(_Origin)


class StatusFiles:
    def __init__(self, rollout_file: Path, database: Path | None) -> None:
        # Not the file's own link, which a new release may point elsewhere.
        self._rollout_file = file = rollout_file.parent.resolve() / rollout_file.name
        self._origin = _Origin(os.fsencode(file).hex(), os.fsencode(database or "").hex())
        state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._beside_file = file.parent / ".rampgate" / f"{file.name}.status"
        self._in_home = Path(state_home, "rampgate", f"{digest(self._origin.file)}.status")
        self._beside_database = [Path(f"{database.resolve()}-status")] if database else []
        self._written: list[Path] = []
        self.unreadable: list[Path] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a second process. The kernel frees a lock when its process ends in any way."""
        with ExitStack() as locks:
            for choices in self._places():
                for path in choices:
                    with suppress(OSError):  # Nothing can be written there, by either process.
                        self._make_folder(path)
                        locks.enter_context(_lock(path))
                        break
            yield

    def load(self) -> list[SavedStatus]:
        found = []
        self.unreadable = []
        for path in (path for choices in self._places() for path in choices):
            try:
                content, _, rest = path.read_bytes().partition(b"\0")
                if content:  # Release 0.1.0 leaves only NULs while its database is up to date.
                    found.append(self._parse(path, content, rest.partition(b"\0")[0]))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except (OSError, ValueError):
                if os.path.exists(path):
                    self.unreadable.append(path)
        return found

    def save(self, key: Key, status: Status) -> None:
        """Raises OSError if no file took it."""
        content = _STATUS.dump_json((key, status), exclude_none=True)
        data = b"\0".join((content, _ORIGIN.dump_json(self._origin), b""))
        written = []
        failures = []
        for choices in self._places():
            for path in choices:
                try:
                    self._write(path, data)
                except OSError as error:
                    failures.append(f"{path}: {error.strerror}")
                else:
                    written.append(path)
                    break
        self._written = written
        if not written:
            raise OSError(failures[0])

    def are_in_place(self) -> bool:
        """Whether the last save worked, and nobody has deleted what it wrote."""
        return bool(self._written) and all(map(os.path.exists, self._written))

    def _places(self) -> list[list[Path]]:
        """For each copy, where it may be, the best first."""
        return [[self._beside_file, self._in_home], self._beside_database]

    def _parse(self, path: Path, content: bytes, rest: bytes) -> SavedStatus:
        origin = _ORIGIN.validate_json(rest) if rest.startswith(b"[") else _Origin()
        unmoved = origin.file == self._origin.file
        database = None
        if unmoved and origin.database:
            database = Path(os.fsdecode(bytes.fromhex(origin.database)))
        key, status = _STATUS.validate_json(content)
        return SavedStatus(key, status, unmoved or path == self._beside_file, database)

    def _make_folder(self, path: Path) -> None:
        if path != self._beside_file:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.parent.is_dir():
            path.parent.mkdir()
            (path.parent / ".gitignore").write_text("*\n")  # A status holds the hashes' keys.

    def _write(self, path: Path, data: bytes) -> None:
        self._make_folder(path)
        if path in self.unreadable:
            aside = path.rename(f"{path}.unreadable-{int(time.time())}")
            log.warning("A status file could not be read, and is kept as %s", aside)
            self.unreadable.remove(path)
        temporary = Path(f"{path}.new")
        try:
            _write_through(temporary, os.O_CREAT | os.O_TRUNC, data + bytes(SPARE_BYTES))
            temporary.replace(path)
        except OSError:
            with suppress(OSError):
                temporary.unlink()
            if not os.path.exists(path) or path.stat().st_size < len(data):
                raise
            _write_through(path, 0, data)  # In place, which needs no free block.
            return
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _write_through(path: Path, flags: int, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _lock(status_file: Path) -> Iterator[None]:
    path = f"{status_file}.lock"
    with open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another `rampgate run` is running, and holds {path}; two could undo each "
                "other's rollbacks, so stop it, or give this one a file and a --database of its own"
            ) from None
        yield
