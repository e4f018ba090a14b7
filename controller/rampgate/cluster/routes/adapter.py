"""What a kind of route must offer. An adapter only reads and edits JSON; its callers do the I/O."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rampgate.cluster.routes.split import TrafficSplit
from rampgate.errors import UserError
from rampgate.kube.calls import Kind, Object
from rampgate.spec.backend import Service
from rampgate.spec.resources import Key


class Unroutable(UserError):
    """The route cannot be made to carry the traffic. The message has the fix."""


@dataclass(frozen=True, slots=True)
class RouteRule:
    """One of a route's rules, as far as it matters whose it is."""

    identity: str
    """Stays the same when the rule moves or its backends change."""
    services: frozenset[Service]
    """Those that get some of its traffic."""


class RouteAdapter(Protocol):
    @property
    def kind(self) -> Kind: ...

    def rules(self, route: Object) -> list[RouteRule]: ...

    def edited(
        self,
        route: Object,
        indexes: list[int],
        own: frozenset[Service],
        mirror: Service | None,
        split: TrafficSplit,
    ) -> Object:
        """The route's `spec`, in which what these rules send to the `own` Services follows
        `split`, and an earlier `mirror` is gone. All else is as it was. Raises Unroutable."""

    def why_unaccepted(self, route: Object) -> str | None:
        """Why no gateway can be taken to follow the route as it now is."""


class RouteKey(NamedTuple):
    adapter: RouteAdapter
    key: Key

    def __str__(self) -> str:
        return f"{self.adapter.kind.name} {self.key.name}"
