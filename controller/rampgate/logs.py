"""Logs as JSON Lines on standard error, written so that no reader can hold a program up."""

import atexit
import io
import json
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime
from queue import SimpleQueue

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}
# These log whole URLs or statements, which may hold secrets, or a line for every job.
_QUIET = ("httpx", "httpcore", "urllib3", "kubernetes", "alembic", "sqlalchemy", "uvicorn")

_STANDARD_ERROR = 2
_MOST_WAITING = 2**20
"""Bytes of lines that wait for standard error to take them."""
_EXIT_PATIENCE = 1.0


class JsonFormatter(logging.Formatter):
    """Fields passed as `extra` become keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _QueuedStream(io.TextIOBase):
    """Stands in for standard error. A thread of its own does the writing, and so the waiting."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.dropped = 0
        self._reported = 0
        self._waiting = 0
        self._counting = threading.RLock()  # A finalizer may write in the middle of a write.
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._keep_writing, name="log", daemon=True)

    def start(self) -> None:
        if self._writer.ident is None:
            self._writer.start()
            atexit.register(self._finish)

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._counting:
            if self._waiting + len(data) > _MOST_WAITING:
                self.dropped += data.count(b"\n")
            elif data:
                self._waiting += len(data)
                self._queue.put(data)
        return len(text)

    def _keep_writing(self) -> None:
        while data := self._queue.get():
            written = _write_whole(data)
            with self._counting:
                self._waiting -= len(data)
                self.dropped += 0 if written else data.count(b"\n")
            if written and data.endswith(b"\n"):
                self._report_dropped()

    def _report_dropped(self) -> None:
        if lines := self.dropped - self._reported:
            message = "standard error did not take some lines, which were dropped"
            fields = {"name": __name__, "levelname": "WARNING", "msg": message, "lines": lines}
            line = JsonFormatter().format(logging.makeLogRecord(fields))
            if _write_whole(f"{line}\n".encode()):
                self._reported += lines

    def _finish(self) -> None:
        self._queue.put(None)
        self._writer.join(_EXIT_PATIENCE)


def _write_whole(data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(_STANDARD_ERROR, data) :]
        except BlockingIOError:  # Another process that shares it has made it non-blocking.
            select.select([], [_STANDARD_ERROR], [])
        except OSError:
            return False
    return True


_stream = _QueuedStream()


def dropped_lines() -> int:
    """How many of this process's lines standard error has not taken."""
    return _stream.dropped


def open_standard_streams() -> None:
    """Put the null device in the place of any that is closed. Otherwise the next socket or
    database would take its number and get the log, and libuv would abort on closing it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    os.close(descriptor)


def configure() -> None:
    """Log at the level that RAMPGATE_LOG_LEVEL names, or at info. Tracebacks, and whatever else
    is printed to `sys.stderr`, wait in the same queue."""
    open_standard_streams()
    _stream.start()
    sys.stderr = _stream
    logging.captureWarnings(True)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    name = os.environ.get("RAMPGATE_LOG_LEVEL", "info").upper()
    level = logging.getLevelNamesMapping().get(name, logging.INFO)
    logging.basicConfig(level=level, handlers=[handler], force=True)
    for library in _QUIET:
        logging.getLogger(library).setLevel(max(level, logging.WARNING))
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
