"""The part of a worker's time that calls which no user waits for may take.

Their cost is estimated from what they read, since timing each read would cost live calls too. Once
they have had their part, each stops reading until its turn comes, and no more are mirrored.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic

from rampgate.router import limits

HANDSHAKE = 1e-3
_READ = 5e-6
_CONTENT_BYTE = 2e-9
_FRAMING_BYTE = 15e-9
"""Seconds of CPU. A body in tiny chunks costs far more to read than its content would."""


def cost_of_read(content: bytes, framed: bytes) -> float:
    return _READ + _CONTENT_BYTE * len(content) + _FRAMING_BYTE * abs(len(framed) - len(content))


class ShadowPacer:
    def __init__(self) -> None:
        self._allowance = limits.SHADOW_BURST
        self._refilled = monotonic()
        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()

    @property
    def is_spent(self) -> bool:
        return self._allowance < 0

    def charge(self, seconds: float) -> None:
        self._allowance -= seconds

    def wait(self, last_cost: float, resume: Callable[[], None]) -> None:
        self._waiting.append((last_cost, resume))

    def refill(self, now: float) -> None:
        """Resume as many calls as can each read again what they read last."""
        earned = limits.SHADOW_CPU * (now - self._refilled)
        self._refilled = now
        spare = self._allowance = min(self._allowance + earned, limits.SHADOW_BURST)
        while self._waiting and spare > 0:
            last_cost, resume = self._waiting.popleft()
            spare -= last_cost
            resume()
