"""How a router's own processes start, and their messages: a length, then that many bytes."""

import asyncio
import sys
from enum import Enum, auto
from typing import BinaryIO

_LENGTH = 4


class WorkerCommand(Enum):
    """What a supervisor tells its workers, besides each status."""

    LEAVE = auto()
    STOP = auto()
    CUT_OFF = auto()
    IN_TOUCH = auto()


def module_command(module: str, *arguments: object) -> list[str]:
    """Runs a module with SIGINT ignored from its first instruction. Ctrl-C reaches every process
    of a terminal's job, and only the supervisor is to act on it."""
    python = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *python]


def frame(data: bytes) -> bytes:
    return frame_head(len(data)) + data


def frame_head(length: int) -> bytes:
    return length.to_bytes(_LENGTH)


async def read_frame(reader: asyncio.StreamReader) -> bytes | None:
    """None once the other process has gone."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH)))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def read_frame_from(file: BinaryIO) -> bytes | None:
    length = int.from_bytes(file.read(_LENGTH))
    data = file.read(length)
    return data if data and len(data) == length else None
