"""JSON that is parsed only as deep as it is needed.

What is not opened stays a `Raw` view of the text. So a request's tensors and images cost no
objects, and reach the backend byte for byte.
"""

from typing import Any

import msgspec
from msgspec import Raw

from rampgate.responses.json_documents import dump_json, parse_json, printable

_decode_level = msgspec.json.Decoder(
    dict[str, Raw] | list[Raw] | str | int | float | bool | None
).decode

dump_lazy = msgspec.json.encode


def opened(value: Any) -> Any:
    """One more level of a `Raw`, whose members are `Raw` in turn. Any other value is returned as
    it is. Raises Unreadable."""
    if not isinstance(value, Raw):
        return value
    try:
        return _decode_level(value)
    except (ValueError, RecursionError):
        whole = parse_json(bytes(value))  # It may hold NaN, or half a surrogate pair.
    if isinstance(whole, dict):
        return {printable(name): _raw(member) for name, member in whole.items()}
    return list(map(_raw, whole)) if isinstance(whole, list) else value


def member(value: Any, *steps: str | int) -> Any:
    """The opened value under these names and indices, or None."""
    for step in steps:
        value = opened(value)
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, dict) else None
        else:
            value = value[step] if isinstance(value, list) and step < len(value) else None
    return opened(value)


def items(value: Any, name: str) -> list[Any]:
    """The opened items of the list under a name, if there is one."""
    found = member(value, name)
    return list(map(opened, found)) if isinstance(found, list) else []


def _raw(value: Any) -> Raw:
    return Raw(dump_json(value).encode())
