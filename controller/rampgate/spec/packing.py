"""Compresses the versions in `status.state` that are not serving, where they are large.

A version holds its whole prompt, and etcd takes 1.5 MiB of one object. One prompt is mostly like
the one before it, so together they compress to little more than one. The routers of 0.1.0 do not
read `packed`, so whatever serves, or would after a plain rollback, stays outside it.
"""

import base64
import json
import lzma
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

PACKED_ABOVE = 65_536
LONGEST_UNPACKED = 64 * 2**20
_LISTS = ("earlier", "dismissed", "stillSelected", "withdrawn", "checkpoints")


def packed(state: dict[str, Any]) -> dict[str, Any]:
    """A state's JSON form, as it is stored."""
    earlier, rejected = state.get("earlier", ()), state.get("rejected", ())
    allowed = (place for place, each in enumerate(earlier) if each["identity"] not in rejected)
    outside = next(allowed, 0) + 1
    lists = {name: state[name] for name in _LISTS if state.get(name)}
    text = json.dumps(lists | {"earlier": earlier[outside:]}, ensure_ascii=False)
    if len(text) <= PACKED_ABOVE:
        return state
    rest = {name: value for name, value in state.items() if name not in lists}
    return rest | {"earlier": earlier[:outside], "packed": _compressed(text)}


def journal_packed(state: dict[str, Any]) -> dict[str, Any]:
    """With the journal on one line, where `kubectl describe` would give it over a hundred."""
    rest = {name: value for name, value in state.items() if name != "journal"}
    text = json.dumps(state["journal"])
    return rest | {"packedJournal": base64.b64encode(zlib.compress(text.encode())).decode()}


def _journal_unpacked(stored: dict[str, Any]) -> dict[str, Any]:
    """One that cannot be read is left out. The database has a copy, and routing needs none."""
    state = {name: value for name, value in stored.items() if name != "packedJournal"}
    with suppress(zlib.error, TypeError, ValueError, RecursionError):
        data = base64.b64decode(stored["packedJournal"])
        state["journal"] = json.loads(zlib.decompressobj().decompress(data, LONGEST_UNPACKED))
    return state


def unpacked(stored: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError if what is packed cannot be read."""
    if "packedJournal" in stored:
        stored = _journal_unpacked(stored)
    if "packed" not in stored:
        return stored
    state = {name: value for name, value in stored.items() if name != "packed"}
    try:
        lists = json.loads(_decompressed(stored["packed"]))
        return state | {name: [*state.get(name, ()), *items] for name, items in lists.items()}
    except (lzma.LZMAError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"packed cannot be read: {error}") from None


# Status is written and read every few seconds, and these change only with a version.
@lru_cache(maxsize=16)
def _compressed(text: str) -> str:
    return base64.b64encode(lzma.compress(text.encode(errors="surrogatepass"), preset=2)).decode()


@lru_cache(maxsize=4)
def _decompressed(text: str) -> bytes:
    decompressor = lzma.LZMADecompressor(memlimit=LONGEST_UNPACKED)
    return decompressor.decompress(base64.b64decode(text), LONGEST_UNPACKED)
