"""The model's other ports: each connection goes to the serving version, and gives no evidence."""

import asyncio
import socket
from typing import cast
from urllib.parse import urlsplit

from rampgate.router import limits
from rampgate.router.counters import WorkerCounters
from rampgate.router.descriptors import Descriptors, reset_connection
from rampgate.router.endpoints import Endpoint
from rampgate.router.goodbyes import Goodbye, goodbye_for, is_http2_or_tls
from rampgate.routing import Routing
from rampgate.spec.compatibility import port_of, router_work
from rampgate.spec.state import Version

_LONGEST_GREETING = 4096


class TcpRelay:
    def __init__(self, namespace: str, descriptors: Descriptors, counters: WorkerCounters) -> None:
        self.descriptors = descriptors
        self.counters = counters
        self.connections: set[RelayedConnection] = set()
        self.serving: Version | None = None
        self._namespace = namespace
        self._host = ""
        self._needs_router = True
        self._endpoints: dict[int, Endpoint] = {}

    def follow(self, routing: Routing) -> None:
        self.serving = routing.stable
        backend = routing.stable.backend
        host = urlsplit(backend.address(self._namespace)).hostname or ""
        if host != self._host:
            self._host = host
            self._endpoints = {}
        self._needs_router = bool(routing.state.passthrough or set(router_work(backend)) - {"url"})
        self._needs_router |= bool(urlsplit(backend.url or "").path)
        for connection in list(self.connections):
            if connection.address != (host, connection.port or port_of(backend)):
                connection.ask_to_leave(or_cut=connection.version in routing.state.rejected)

    def ask_all_to_leave(self) -> None:
        for connection in list(self.connections):
            connection.ask_to_leave(or_cut=False)

    def endpoint(self, port: int) -> Endpoint:
        return self._endpoints.setdefault(port, Endpoint(self._host, port))

    def take_over(self, transport: asyncio.Transport, data: bytes) -> bool:
        """Relays a connection to the port under test, if it speaks what the proxy does not. A
        version whose requests need a router's changes is never reached in this way."""
        if self._needs_router or not is_http2_or_tls(data):
            return False
        connection = RelayedConnection(self, port=None)
        transport.set_protocol(connection)
        connection.connection_made(transport)
        connection.data_received(data)
        return True


class RelayedConnection(asyncio.Protocol):
    """The client's end. It lasts until both ends have closed."""

    _client: asyncio.Transport

    def __init__(self, relay: TcpRelay, port: int | None) -> None:
        """With no `port`, it is the one on which the version is called."""
        self.port = port
        self.address: tuple[str, int] | None = None
        self.version = ""
        self._relay = relay
        self._backend: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._early = b""
        """What the client sent before the backend was connected."""
        self._greeting = b""
        """What the backend sent before the client had said which protocol it speaks."""
        self._goodbye = Goodbye()
        self._has_begun = False
        self._client_ended = self._backend_ended = False
        self._closed_ends = 0
        self._quiet_since = 0.0
        """When a check first saw the present silence. Any byte sets it to zero."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        relay = self._relay
        relay.counters.relayed += 1
        serving = relay.serving
        if not (serving and relay.descriptors.admit(self) and relay.descriptors.make_room(1, True)):
            self._fail()
            return
        relay.descriptors.tunnels.add(self)
        relay.connections.add(self)
        endpoint = relay.endpoint(self.port or port_of(serving.backend))
        self.address = endpoint.host, endpoint.port
        self.version = serving.identity
        self._connecting = asyncio.create_task(self._connect(endpoint))

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            await endpoint.connect(lambda: _BackendEnd(self), None, limits.CONNECT_TIMEOUT)
        except OSError:
            self._fail()

    def _fail(self) -> None:
        self._relay.counters.failed_relays += 1
        self.reset()

    def data_received(self, data: bytes) -> None:
        self._quiet_since = 0.0
        if not self._has_begun:
            self._has_begun = True
            goodbye = goodbye_for(data, self._greeting)
            goodbye.wanted = self._goodbye.wanted
            self._goodbye = goodbye
        self._goodbye.client_spoke()
        if self._backend is None:
            self._early += data
            self._client.pause_reading()
        elif not self._backend.is_closing():
            self._backend.write(data)

    def eof_received(self) -> bool:
        self._client_ended = True
        self._pass_on_endings()
        return True

    def pause_writing(self) -> None:
        if self._backend:
            self._backend.pause_reading()

    def resume_writing(self) -> None:
        if self._backend and not self._backend_ended:
            self._backend.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self._backend is None:
            if self._connecting:
                self._connecting.cancel()
            self._forget()
        elif error:
            reset_connection(self._backend)
        else:
            self._backend.close()
        self._end_closed()

    def backend_connected(self, backend: asyncio.Transport) -> None:
        self._backend = backend
        if self._client.is_closing():
            backend.abort()
            return
        for transport in (self._client, backend):
            # A connection may be quiet for hours, so only TCP can tell that a peer has vanished.
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.regulate_client(backend_is_congested=False)
        backend.write(self._early)
        self._early = b""
        self._pass_on_endings()

    def backend_sent(self, data: bytes) -> None:
        self._quiet_since = 0.0
        if not self._has_begun:
            self._greeting += data
            self._has_begun = len(self._greeting) > _LONGEST_GREETING
        if not (self._client.is_closing() or self._backend_ended):
            self._client.write(self._goodbye.added_to(data))

    def regulate_client(self, backend_is_congested: bool) -> None:
        if backend_is_congested:
            self._client.pause_reading()
        elif not self._client_ended:
            self._client.resume_reading()

    def backend_ended(self) -> None:
        self._backend_ended = True
        self._pass_on_endings()

    def backend_lost(self, error: Exception | None) -> None:
        if error:
            reset_connection(self._client)
        else:
            self._client.close()
        self._end_closed()

    def _pass_on_endings(self) -> None:
        """One side may have said all that it has to say, and still listen."""
        if self._backend is None:
            return
        ends = ((self._client_ended, self._backend), (self._backend_ended, self._client))
        for other_ended, transport in ends:
            if self._client_ended and self._backend_ended:
                transport.close()
            elif other_ended and not transport.is_closing():
                transport.write_eof()

    def _end_closed(self) -> None:
        self._closed_ends += 1
        if self._closed_ends == 2:
            self._forget()

    def _forget(self) -> None:
        self._relay.descriptors.forget(self)
        self._relay.connections.discard(self)

    def ask_to_leave(self, or_cut: bool) -> None:
        """`or_cut` says what to do if its protocol has no way to ask."""
        self._goodbye.wanted = True
        if self._goodbye.is_possible:
            self.backend_sent(b"")
        elif or_cut:
            self.reset()

    # As one of the worker's client connections

    def check(self, now: float) -> None:
        self._quiet_since = self._quiet_since or now

    def idle_since(self, now: float) -> float | None:
        """Nothing says whether a request is under way, so only a long silence counts."""
        is_idle = self._quiet_since and now - self._quiet_since >= limits.STALL_TIMEOUT
        return self._quiet_since if is_idle else None

    def give_way(self) -> bool:
        self.reset()
        return True

    def reset(self) -> None:
        reset_connection(self._client)
        if self._backend:
            reset_connection(self._backend)


class _BackendEnd(asyncio.Protocol):
    def __init__(self, connection: RelayedConnection) -> None:
        self._connection = connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection.backend_connected(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        self._connection.backend_sent(data)

    def eof_received(self) -> bool:
        self._connection.backend_ended()
        return True

    def pause_writing(self) -> None:
        self._connection.regulate_client(backend_is_congested=True)

    def resume_writing(self) -> None:
        self._connection.regulate_client(backend_is_congested=False)

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.backend_lost(error)
