"""The process that a command runs in: its encoding, its output, and its status after a crash.

CI reads exit status 1 as a verdict, so nothing else may give it.
"""

import io
import os
import sys
from types import TracebackType
from typing import Any, TextIO

from rampgate.errors import UserError

_CRASHED = 70
"""EX_SOFTWARE."""


def prepare() -> None:
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Arguments and file names have been decoded already, so only a new start can mend them.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    sys.stdout = _lenient(1, sys.stdout)
    sys.stderr = _lenient(2, sys.stderr)
    sys.excepthook = _report_crash


def _report_crash(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    sys.__excepthook__(kind, error, trace)
    print("Error: Rampgate crashed. This is a bug, and no verdict.", file=sys.stderr)
    sys.exit(_CRASHED)


def _lenient(descriptor: int, usual: TextIO) -> TextIO:
    """Writes each line at once, and escapes what the locale cannot show."""
    output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    return io.TextIOWrapper(output, usual.encoding, errors="backslashreplace", line_buffering=True)


class _Output(io.FileIO):
    """A reader that leaves, as `head` does, neither stops a command halfway nor changes its
    verdict. A result that is lost in another way, as on a full disk, is an error."""

    _failed = False

    def write(self, data: Any, /) -> int:
        if not self._failed:
            try:
                return super().write(data)
            except OSError as error:
                self._failed = True
                if self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                    raise UserError(f"cannot write to standard output: {error.strerror}") from None
        return len(data)
