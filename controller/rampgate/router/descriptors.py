"""Who gets a worker's file descriptors when they run short.

Live requests come first. Pooled connections give way to them, then mirrored calls, and then idle
clients. Room is made ahead of need, since libuv resets every waiting client once `accept` fails.
"""

import asyncio
import heapq
import resource
import socket
import struct
from collections.abc import Collection
from operator import attrgetter
from time import monotonic
from typing import ClassVar, Protocol

from rampgate.router import limits

MOST_FOR_A_CALL = 2
"""A connection with TLS holds a second descriptor."""

_OWN = 96
"""For the process itself: its loop, its helpers' pipes, evidence, lookups and Secrets, and for the
clients that are being turned away."""
_TURNED_AWAY = 32
_SEARCH_GAP = 0.01
"""Seconds after a search for idle clients that found none, in which there is no other."""


def reset_connection(transport: asyncio.Transport) -> None:
    """Close it so that the peer sees a failure, and not a clean end."""
    if not transport.is_closing():
        at_once = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
    transport.abort()


class ClientConnection(Protocol):
    def check(self, now: float) -> None:
        """Hold the connection to its timeouts."""

    def reset(self) -> None: ...

    def idle_since(self, now: float) -> float | None:
        """None while it has a request or a response under way."""

    def give_way(self) -> bool:
        """Close an idle connection, unless a request has just arrived on it."""


class _Call(Protocol):
    expendable: ClassVar[bool]
    started: float

    @property
    def descriptors(self) -> int: ...

    def give_way(self) -> None: ...


class _Pool(Protocol):
    @property
    def descriptors(self) -> int:
        """Those that its idle connections hold."""

    def close_idle(self, count: int) -> None: ...


class Descriptors:
    """It counts what is open at the moment, so no mistake can add up over time."""

    def __init__(self, calls: Collection[_Call]) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._calls = calls
        self._most = files - min(_OWN, files // 2)
        self._most_clients = min(limits.CLIENTS, self._most // 2)
        """Each may need a connection to a backend."""
        self._batch = self._most_clients // 64 + 1
        """How many give way at once, so that finding them costs little for each."""
        self._next_search = 0.0
        self.pools: list[_Pool] = []
        self.clients: dict[ClientConnection, None] = {}
        """The oldest comes first."""
        self.tunnels: set[ClientConnection] = set()
        self.turned_away: set[ClientConnection] = set()

    def _has_free(self, count: int, pooled_are_free: bool = False) -> bool:
        left = self._most - count - len(self.clients) - len(self.tunnels)
        if not pooled_are_free:
            left -= sum(pool.descriptors for pool in self.pools)
        if left >= MOST_FOR_A_CALL * len(self._calls):
            return True
        return left >= sum(call.descriptors for call in self._calls)

    def has_room_for_mirrors(self, copies: int) -> bool:
        """They leave a batch free, or the next live request would end one of them."""
        return self._has_free(MOST_FOR_A_CALL * copies + self._batch, pooled_are_free=True)

    def admit(self, client: ClientConnection) -> bool:
        """False if too many clients are busy."""
        if len(self.clients) >= self._most_clients:
            self._close_idle_clients()
        if len(self.clients) < self._most_clients and self.make_room(1, live=True):
            self.clients[client] = None
            return True
        self.turned_away.add(client)
        return False

    @property
    def can_linger(self) -> bool:
        """Whether a client that is turned away can stay until it has read why."""
        return len(self.turned_away) <= _TURNED_AWAY

    def forget(self, client: ClientConnection) -> None:
        self.clients.pop(client, None)
        self.tunnels.discard(client)
        self.turned_away.discard(client)

    def make_room(self, count: int, live: bool) -> bool:
        """For this many beside those of the calls in flight. What it closes is free before a task
        that is created afterwards runs."""
        steps = [self._close_pooled]
        if live:
            steps += [self._end_mirrors, self._close_idle_clients]
        for step in steps:
            if self._has_free(count):
                return True
            step()
        return self._has_free(count)

    def _close_pooled(self) -> None:
        for pool in self.pools:
            pool.close_idle(MOST_FOR_A_CALL * self._batch)

    def _end_mirrors(self) -> None:
        """The newest go. Ending the oldest would hide the slow answers of a slow candidate."""
        mirrors = (call for call in self._calls if call.expendable)
        for call in heapq.nlargest(MOST_FOR_A_CALL * self._batch, mirrors, attrgetter("started")):
            call.give_way()

    def _close_idle_clients(self) -> None:
        now = monotonic()
        if now < self._next_search:
            return
        idle = {client: since for client in self.clients if (since := client.idle_since(now))}
        closed = 0
        for client in sorted(idle, key=idle.__getitem__):
            if closed < self._batch and client.give_way():
                self.forget(client)
                closed += 1
        if not closed:
            self._next_search = now + _SEARCH_GAP
