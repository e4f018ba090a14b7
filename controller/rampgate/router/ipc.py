"""Messages between a router's own processes: a length, then that many bytes."""

import asyncio
from enum import Enum, auto
from typing import BinaryIO

_LENGTH = 4


class WorkerCommand(Enum):
    """What a supervisor tells its workers, besides each status."""

    LEAVE = auto()
    STOP = auto()


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH) + data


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
