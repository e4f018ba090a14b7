"""A WebSocket: bytes both ways, unread."""

import asyncio
import socket
from collections.abc import Callable


class _TunnelEnd(asyncio.Protocol):
    def __init__(self, other: asyncio.Transport, on_closed: Callable[[], None]) -> None:
        self._other = other
        self._on_closed = on_closed

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._on_closed()


def join(
    client: asyncio.Transport, backend: asyncio.Transport, backend_left: Callable[[], None]
) -> None:
    """The client's present protocol still hears when its connection is lost."""
    protocol = client.get_protocol()

    def client_left() -> None:
        protocol.connection_lost(None)
        backend.close()

    client.set_protocol(_TunnelEnd(backend, client_left))
    backend.set_protocol(_TunnelEnd(client, backend_left))
    for transport in (client, backend):
        # A tunnel may be quiet for hours, so only TCP can tell that a peer has vanished.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        transport.resume_reading()
