"""A WebSocket: bytes both ways, unread."""

import asyncio
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rampgate.router.http1.downstream import Downstream


class _End(asyncio.Protocol):
    def __init__(self, other: asyncio.Transport, closed: Callable[[], None]) -> None:
        self._other = other
        self._closed = closed

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._closed()


def join(client: "Downstream", backend: asyncio.Transport) -> None:
    early, front = client.hand_over(), client.transport
    if front.is_closing():
        backend.abort()
        return

    def client_left() -> None:
        client.connection_lost(None)
        backend.close()

    front.set_protocol(_End(backend, client_left))
    backend.set_protocol(_End(front, client.close))
    for transport in (front, backend):
        # A tunnel may be quiet for hours, so only TCP can tell that a peer has vanished.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        transport.resume_reading()
    backend.write(early)
