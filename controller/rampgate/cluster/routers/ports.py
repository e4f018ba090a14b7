"""The ports on which a rollout's routers listen, and what they do with each.

Routers declare the model's container ports under the same names and numbers. So a Service moves
between the model's pods and the routers by its selector alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from rampgate.kube.calls import Object
from rampgate.spec.rollout import DeclaredRollout

ROUTER_PORT = 8080
"""Proxied for the Services whose target Rampgate sets, unless the model has another use for it."""
_METRICS_PORT = 9090
_METRICS_NAMES = ("metrics", "router-metrics")

Target = int | str
"""A Service's `targetPort`."""


@dataclass(frozen=True, slots=True)
class RouterPorts:
    proxied: tuple[int, ...] = (ROUTER_PORT,)
    """They all lead to the port under test."""
    relayed: tuple[int, ...] = ()
    metrics: int = _METRICS_PORT
    names: frozenset[tuple[str, int]] = frozenset({("http", ROUTER_PORT), ("metrics", metrics)})

    @property
    def entry(self) -> int:
        """The target that Rampgate gives a Service."""
        return ROUTER_PORT if ROUTER_PORT in self.proxied else self.proxied[0]

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*self.proxied, *self.relayed, self.metrics)

    def number(self, target: Target) -> int | None:
        """None if no router listens there."""
        number = dict(self.names).get(target) if isinstance(target, str) else target
        return number if number in self.numbers else None

    def name(self, number: int) -> str | None:
        return next((name for name, named in self.names if named == number), None)

    def proxies(self, target: Target) -> bool:
        return self.number(target) in self.proxied

    def relays(self, target: Target) -> bool:
        return self.number(target) in self.relayed

    def declarations(self) -> list[Object]:
        """For the router's container."""
        named = ((self.name(number), number) for number in self.numbers)
        return [({"name": name} if name else {}) | {"containerPort": n} for name, n in named]

    def arguments(self) -> list[str]:
        return [
            f"--listen=[::]:{self.proxied[0]}",
            *(f"--also-listen={number}" for number in self.proxied[1:]),
            *(f"--relay={number}" for number in self.relayed),
            f"--metrics=[::]:{self.metrics}",
        ]


def ports_for(rollout: DeclaredRollout, still_proxied: Iterable[int] = ()) -> RouterPorts:
    """`still_proxied` are the targets of Services that have yet to be moved to `entry`."""
    declared = rollout.router.ports
    numbers = {port.container_port for port in declared}
    tested = rollout.port_under_test(declared)
    proxied = [tested.container_port] if tested else []
    if ROUTER_PORT not in numbers or not tested:
        proxied.append(ROUTER_PORT)
    proxied += sorted(set(still_proxied))
    metrics = next(n for n in count(_METRICS_PORT) if n not in (*numbers, *proxied))
    taken = {port.name for port in declared}
    wanted_names = [
        *((port.name, port.container_port) for port in declared),
        *([] if ROUTER_PORT in numbers or "http" in taken else [("http", ROUTER_PORT)]),
        (next((name for name in _METRICS_NAMES if name not in taken), None), metrics),
    ]
    return RouterPorts(
        proxied=tuple(dict.fromkeys(proxied)),
        relayed=tuple(sorted(numbers.difference(proxied))),
        metrics=metrics,
        names=frozenset(_one_name_each(wanted_names)),
    )


def _one_name_each(wanted: list[tuple[str | None, int]]) -> Iterator[tuple[str, int]]:
    """Server-side apply refuses a container that declares a number twice."""
    used: set[str | int] = set()
    for name, number in wanted:
        if name and not used & {name, number}:
            used |= {name, number}
            yield name, number


def ports_in(deployment: Object) -> RouterPorts:
    """Those of a routers' Deployment, of this release or an earlier one."""
    containers = deployment["spec"]["template"]["spec"]["containers"]
    container: Object = next((each for each in containers if each["name"] == "router"), {})
    options = [argument.partition("=")[::2] for argument in container.get("args", ())]

    def given(*names: str) -> tuple[int, ...]:
        values = (value.rpartition(":")[2] for name, value in options if name in names)
        return tuple(int(value) for value in values if value.isdecimal())

    named = (port for port in container.get("ports", ()) if "name" in port)
    return RouterPorts(
        proxied=given("--listen", "--also-listen") or (ROUTER_PORT,),
        relayed=given("--relay"),
        metrics=next(iter(given("--metrics")), _METRICS_PORT),
        names=frozenset((port["name"], port["containerPort"]) for port in named),
    )


def next_target(
    present: Target, wanted: RouterPorts, running: RouterPorts, rolled_out: bool
) -> Target:
    """For a Service's port that Rampgate steers. It moves only to what every router pod proxies."""
    if wanted.proxies(present) and running.proxies(present):
        return present
    if rolled_out and running.proxies(wanted.entry):
        return wanted.entry
    return present if running.proxies(present) else running.entry
