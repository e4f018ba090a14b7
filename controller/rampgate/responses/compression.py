"""Content codings, undone within a bound."""

import sys
import zlib
from collections.abc import Callable

import brotli

from rampgate.responses.json_documents import Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_INFLATED = 32 * 2**20

Inflater = Callable[[bytes, int], bytes]
"""Takes the next piece, and about how many bytes it may give at most."""


class Corrupt(Unreadable):
    """No client could read it either."""


def inflate(body: bytes, encoding: str, marks: list[int] | None = None) -> bytes:
    """The body without its codings. Offsets in `marks` are moved to where they fall in it."""
    for coding in reversed(encoding.lower().replace(",", " ").split()):
        if coding != "identity" and body:
            body = _undo(_inflater(coding, body), body, marks or [])
    return body


def _undo(inflater: Inflater, body: bytes, marks: list[int]) -> bytes:
    plain = bytearray()
    start = 0
    for index, end in enumerate([*marks, len(body)]):
        try:
            if end > start:
                plain += inflater(body[start:end], MAX_INFLATED + 1 - len(plain))
        except (zlib.error, brotli.error, zstd.ZstdError):
            raise Corrupt("its compression is corrupt") from None
        if len(plain) > MAX_INFLATED:
            raise Unreadable(f"it inflates to more than {MAX_INFLATED >> 20} MiB")
        if index < len(marks):
            marks[index] = len(plain)
        start = end
    return bytes(plain)


def _inflater(coding: str, body: bytes) -> Inflater:
    if coding in ("gzip", "x-gzip"):
        return _members(lambda: zlib.decompressobj(16 + zlib.MAX_WBITS))
    if coding == "deflate":
        wrapped = body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
        return zlib.decompressobj(zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS).decompress
    if coding == "zstd":
        return _members(zstd.ZstdDecompressor)
    if coding == "br":
        reader = brotli.Decompressor()
        return lambda piece, most: bytes(reader.process(piece, output_buffer_limit=most))
    raise Unreadable("its content coding is none of gzip, deflate, br and zstd")


def _members(begin: "Callable[[], zlib._Decompress | zstd.ZstdDecompressor]") -> Inflater:
    """A server may compress each event of a stream on its own."""
    reader = begin()

    def inflater(piece: bytes, most: int) -> bytes:
        nonlocal reader
        plain = bytearray()
        for start in range(0, len(piece), 16_384):  # Or each member would copy all that follows.
            rest = piece[start : start + 16_384]
            while rest and len(plain) < most:
                reader = begin() if reader.eof else reader
                plain += reader.decompress(rest, most - len(plain))
                rest = reader.unused_data
        return bytes(plain)

    return inflater
