"""Answers that are kept as they pass, within a budget that they all share."""

import zlib
from array import array

from rampgate.router import limits

_BLOCK = 8192


class ByteBudget:
    """The bytes that are held for one purpose."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = 0


class ResponseBuffer:
    __slots__ = ("_arrivals", "_budget", "_held", "_length", "_packed", "_tail", "clipped")

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._packed: list[bytes] = []
        self._tail = bytearray()
        self._arrivals = array("d")
        self._length = self._held = 0
        self.clipped = False

    def add(self, content: bytes, seconds: float) -> None:
        self._length += len(content)
        if self.clipped or self._length > limits.ANSWER or self._budget.held > limits.ANSWERS:
            self.clipped = True
            return
        self._tail += content
        self._arrivals.extend((self._length, seconds))
        growth = len(content) + 16
        if len(self._tail) > _BLOCK and self._budget.held > limits.ANSWERS // 4:
            # A token stream is mostly the same envelope, so many times more of them fit packed.
            self._packed.append(zlib.compress(self._tail, 1))
            growth += len(self._packed[-1]) - len(self._tail)
            self._tail = bytearray()
        self._held += growth
        self._budget.held += growth

    def release(self) -> None:
        self._budget.held -= self._held
        self._held = 0

    @property
    def body(self) -> bytes:
        return b"".join([*map(zlib.decompress, self._packed), self._tail])

    @property
    def arrivals(self) -> list[tuple[int, float]]:
        pairs = zip(self._arrivals[::2], self._arrivals[1::2], strict=True)
        return [(int(length), seconds * 1000) for length, seconds in pairs]
