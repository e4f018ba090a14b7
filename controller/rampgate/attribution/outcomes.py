"""TODO."""

from dataclasses import dataclass

import msgspec


class Outcome(msgspec.Struct, gc=False):
    unit: bytes | None
    """The raw id. Only its keyed hash is stored, as with `id`."""
    event: str
    value: float | str | bool
    """A label's may be a class."""
    time: float
    id: str | None = None
    request: str | None = None
    item: str | None = None


@dataclass(frozen=True, slots=True)
class OutcomeCounts:
    stored: int
    duplicate: int
