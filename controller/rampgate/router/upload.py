"""A request's body that did not come in one read with its head."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rampgate.router import limits
from rampgate.router.chunks import ChunkReader, chunk, last_chunk
from rampgate.router.http1.parse import CHUNKED, Request, passable_trailers
from rampgate.router.transcript import ByteBudget

if TYPE_CHECKING:
    from rampgate.router.http1.downstream import Downstream


class Upload:
    """Passes the body on as it comes, and keeps a copy for as long as it is small enough.

    Chunks are written anew, so a backend never has to read a client's framing.
    """

    def __init__(self, client: "Downstream", request: Request, budget: ByteBudget) -> None:
        self.client = client
        self._request = request
        self._budget = budget
        self._chunks = ChunkReader() if request.length == CHUNKED else None
        self._held: bytearray | None = bytearray()
        self._charged = 0
        self.size = 0
        self.done = False
        self.limit = limits.BACKLOG
        """The most that is worth keeping. At the least, enough to try another connection."""
        self.then: Callable[[], None] | None = None
        """Called when the body is whole, or has proved too large to keep."""

    @property
    def too_large(self) -> bool:
        crowded = self.size > limits.BACKLOG and self._budget.held > limits.UPLOADS
        return crowded or max(self.size, self._request.length) > self.limit

    def so_far(self) -> bytes | None:
        """All that has come, framed for a backend. None if it was not kept."""
        return None if self._held is None else self._frame(bytes(self._held))

    def read(self, data: bytes) -> bytes:
        """Take what belongs to the body, and return the rest."""
        request, relay = self._request, self.client.relay
        if self._chunks:
            content, rest = self._chunks.read(data), self._chunks.rest
            self.done = rest is not None
        else:
            remaining = request.length - self.size
            content, rest = data[:remaining], data[remaining:]
            self.done = len(content) == remaining
        self.size += len(content)
        if self.done and self._chunks:
            request.trailers = passable_trailers(self._chunks.trailers)
        self._keep(content)
        if relay and relay.link:
            relay.link.write(self._frame(content))
            if self.done and self._chunks:
                relay.link.write(last_chunk(relay.target.screened(request.trailers)))
            if self.size > limits.BACKLOG and self.too_large:
                self._forget()
        if relay:
            relay.restart_clock()
        self._conclude()
        return rest or b""

    def discard(self) -> None:
        """The request is answered or given up, so nobody needs more of the body."""
        self._forget()
        self.then = None

    def _conclude(self) -> None:
        if self.done and self._held is not None:
            self._request.body, self._request.upload = bytes(self._held), None
            self._held = None  # It stays in the budget until the request is answered.
        if (then := self.then) and (self.done or self.too_large):
            self.then = None
            then()

    def _frame(self, content: bytes) -> bytes:
        return chunk(content) if self._chunks else content

    def _keep(self, content: bytes) -> None:
        if self._held is not None:
            self._held += content
            self._charged += len(content)
            self._budget.held += len(content)

    def _forget(self) -> None:
        self._budget.held -= self._charged
        self._held, self._charged = None, 0
