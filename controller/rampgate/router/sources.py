"""Reads the values that a backend takes from a Secret or a variable."""

import os
import re
from collections import deque
from pathlib import Path

from rampgate.spec.backend import HeaderSource, ValueSource

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

credentials_read: deque[bytes] = deque(maxlen=64)
"""The latest that this process has read, so that no answer which repeats one is kept."""


def note_credential(value: bytes) -> None:
    if value and value not in credentials_read:
        credentials_read.append(value)


def read_value(source: str | ValueSource, secrets: Path | None) -> bytes:
    """Raises LookupError, whose text says where the value should be."""
    if isinstance(source, str):
        return source.encode()
    if secret := source.secret:
        try:
            value = (secrets / secret.name / secret.key).read_bytes() if secrets else b""
        except OSError:
            value = b""
    else:
        value = os.environb.get(os.fsencode(source.env or ""), b"")
    if not value.strip():
        raise LookupError(f"{_place(source)} is missing or empty where the router runs")
    return value.strip()


def header_value(source: str | HeaderSource, secrets: Path | None) -> bytes:
    """Raises LookupError, as `read_value` does."""
    value = read_value(source, secrets)
    if isinstance(source, str):
        return value
    if _CONTROL_CHARACTER.search(value):
        raise LookupError(f"{_place(source)} holds a line break or a control character")
    note_credential(value)
    return source.prefix.encode() + value


def _place(source: ValueSource) -> str:
    secret = source.secret
    return f"key {secret.key} of Secret {secret.name}" if secret else f"variable {source.env}"
