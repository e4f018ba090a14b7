"""A request and its response as the router sees them, whatever HTTP version carried them.

Headers are one block of bytes, in which each `name: value` follows a CRLF. They pass through as
they came, with no Python call for each of them.
"""

import re
import zlib
from array import array
from collections.abc import Callable
from functools import lru_cache
from io import BytesIO

from msgspec import Struct

from rampgate.router import limits

UNSTATED = -1
"""The length of a message that does not give one. An HTTP version may use lower numbers too."""

BODY_HEADERS = frozenset(
    [b"content-encoding", b"content-md5", b"content-digest", b"digest", b"etag"]
)
"""The headers that stop being true when a body is rewritten."""

_COMPRESSED_BLOCK = 8192


class HttpError(Exception):
    """A message that cannot be passed on, and the status that tells a client so."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(Struct):
    method: bytes
    target: bytes
    headers: bytes
    """Those that are passed on."""
    length: int
    websocket: bool
    preview: bytes
    """A tester's token."""
    via: bytes
    """The marks of the routers that it has come through."""
    host: bytes = b""
    peer: bytes = b""
    """The host that it asked for, and the address that it came from. Empty in the router's own."""
    id: bytes = b""
    body: bytes = b""
    upload: "Upload | None" = None
    """Stands in for the body while it arrives, and afterwards if it was too large to keep."""
    trailers: bytes = b""


class Response(Struct, gc=False):
    """What comes before the body, which follows in pieces."""

    status: int
    headers: bytes
    """Those that are passed on."""
    length: int
    status_line: bytes
    """Only for passing on, and empty in an HTTP version that has none."""


@lru_cache(64)
def header_pattern(name: str) -> re.Pattern[bytes]:
    """Finds a header's value, as group 1."""
    return re.compile(rb"\n(?i:%s):[ \t]*([^\r]*)" % re.escape(name.encode()))


def header(headers: bytes, name: str) -> str:
    found = header_pattern(name).search(headers)
    return found[1].decode("latin-1").strip() if found else ""


def is_compressed(headers: bytes) -> bool:
    return header(headers, "content-encoding").lower() not in ("", "identity")


def without_headers(headers: bytes, names: frozenset[bytes]) -> bytes:
    lines = headers.split(b"\r\n")
    return b"\r\n".join(line for line in lines if line.partition(b":")[0].lower() not in names)


class ByteBudget(Struct):
    """The bytes that a worker holds for one purpose."""

    held: int = 0


class Upload:
    """A request's body that did not come with its headers. A copy is kept while it is small."""

    def __init__(self, request: Request, budget: ByteBudget) -> None:
        self.request = request
        self._budget = budget
        self._charged = 0
        self.kept: BytesIO | None = BytesIO()
        """All that has come. None once it has been dropped, or has become the request's body."""
        self.size = 0
        self.done = False
        self.limit = limits.BACKLOG
        """The most that is worth keeping. At the least, enough to try another connection."""
        self.expendable = False
        """The live call can do without the copy, so it leaves room for those that cannot."""
        self.on_end: Callable[[], None] | None = None
        """Called when the body is whole, or has proved too large to keep."""

    @property
    def too_large(self) -> bool:
        room = limits.UPLOADS // 2 if self.expendable else limits.UPLOADS
        crowded = self.size > limits.BACKLOG and self._budget.held > room
        return crowded or max(self.size, self.request.length) > self.limit

    def add(self, content: bytes, done: bool) -> None:
        self.size += len(content)
        self.done = done
        if self.kept is not None:
            self.kept.write(content)
            self._charged += len(content)
            self._budget.held += len(content)

    def settle(self) -> None:
        """Follows each `add`, once a call that is under way has passed the content on."""
        if self.done and self.kept is not None:
            self.request.body = self.kept.getvalue()  # It takes the buffer, with no copy.
            self.request.upload = None
            self.kept = None  # It stays in the budget until the request is answered.
        on_end = self.on_end
        if on_end and (self.done or self.too_large):
            self.on_end = None
            on_end()

    def drop_copy(self) -> None:
        self._budget.held -= self._charged
        self._charged = 0
        self.kept = None

    def discard(self) -> None:
        """The request is answered or given up, so nobody needs more of the body."""
        self.drop_copy()
        self.on_end = None


class BodyBuffer:
    """A response's body, kept as it passes, with the time at which each piece came."""

    __slots__ = ("_arrivals", "_blocks", "_budget", "_charged", "_length", "_tail", "clipped")

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._blocks: list[bytes] = []
        self._tail = bytearray()
        self._arrivals = array("d")
        self._length = self._charged = 0
        self.clipped = False

    def add(self, content: bytes, seconds: float) -> None:
        self._length += len(content)
        if self.clipped or self._length > limits.RESPONSE or self._budget.held > limits.RESPONSES:
            self.clipped = True
            return
        self._tail += content
        self._arrivals.extend((self._length, seconds))
        growth = len(content) + 16
        if len(self._tail) > _COMPRESSED_BLOCK and self._budget.held > limits.RESPONSES // 4:
            # A token stream is mostly the same envelope, so many times more of them fit compressed.
            # Large pieces are no such stream, and compressing them would hold up other requests.
            level = 1 if len(self._tail) < 2 * _COMPRESSED_BLOCK else 0
            self._blocks.append(zlib.compress(self._tail, level))
            growth += len(self._blocks[-1]) - len(self._tail)
            self._tail = bytearray()
        self._charged += growth
        self._budget.held += growth

    def release(self) -> None:
        self._budget.held -= self._charged
        self._charged = 0

    @property
    def body(self) -> bytes:
        return b"".join([*map(zlib.decompress, self._blocks), self._tail])

    @property
    def arrivals(self) -> list[tuple[int, float]]:
        pairs = zip(self._arrivals[::2], self._arrivals[1::2], strict=True)
        return [(int(length), seconds * 1000) for length, seconds in pairs]
