"""How a router is set up."""

from pathlib import Path

from msgspec import Struct

from rampgate.spec.resources import Key

DRAIN = 300
"""Seconds. A long answer streams for minutes."""


class RouterSettings(Struct, frozen=True, kw_only=True):
    key: Key
    listen: tuple[str, int]
    """Where clients call. Port 0 takes a free one."""
    controller: str
    """The URL of the admin API, which takes the evidence."""
    also_listen: tuple[int, ...] = ()
    """Further ports of that host, which are served as `listen` is."""
    relay: tuple[int, ...] = ()
    """Ports of that host whose connections go unread to the same port of the serving version."""
    relay_http2_and_tls: bool = False
    """Whether those go unread to the serving version too, where HTTP/1 is expected."""
    metrics: tuple[str, int] | None = None
    """Where /healthz, /readyz and /metrics are served."""
    token: str | None = None
    token_file: Path | None = None
    """Holds the bearer token instead. It is read for each batch, since it rotates."""
    workers: int = 1
    cache: Path | None = None
    """The file that keeps the last routing across a restart."""
    secrets: Path | None = None
    """A Secret header's value is the file NAME/KEY in this folder."""
    drain: float = DRAIN
    """Seconds that requests in flight get to finish when the router stops."""
    linger: float = 0.0
    """Seconds before that in which it is unready but serves, while balancers forget it."""
