"""Which of a route's rules are a rollout's, and the patch that makes them follow a split. No I/O.

A rollout owns a rule that leads to spec.stable, and notes that in an annotation. So the rule is
still known after a promotion, and one that the user points at the candidate is never taken.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import TypeAdapter, ValidationError

from rampgate.cluster.routes.adapter import RouteAdapter, RouteKey, RouteRule, Unroutable
from rampgate.cluster.routes.gateway_api import ROUTE_ADAPTERS
from rampgate.cluster.routes.split import TrafficSplit
from rampgate.kube.calls import ApiCall, Object, dig, key_of, version_guard
from rampgate.spec.backend import Service
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec, TrafficSpec
from rampgate.spec.state import Record, State

OWNERSHIP_ANNOTATION = f"{GROUP}/claims"


class Ownership(Record):
    """What one rollout last wrote to the route."""

    rules: dict[int, str] = {}  # noqa: RUF012
    """The identity of each rule, by its index."""
    services: tuple[Service, ...] = ()
    mirror: Service | None = None
    routers: Service | None = None
    """Set while the rules lead to the routers."""


_OWNERS = TypeAdapter(dict[str, Ownership])


def named_route(rollout: Key, traffic: TrafficSpec) -> RouteKey:
    return RouteKey(ROUTE_ADAPTERS[traffic.kind], Key(rollout.namespace, traffic.chosen.name))


def owners_of(route: Object | None) -> dict[str, Ownership]:
    """By the rollout's name. An annotation that somebody has damaged is as good as none."""
    text = dig(route, "metadata", "annotations", OWNERSHIP_ANNOTATION) or "{}"
    try:
        return _OWNERS.validate_json(text)
    except ValidationError:
        return {}


@dataclass(frozen=True)
class OwnedRules:
    """One rollout's part of one route."""

    adapter: RouteAdapter
    route: Object
    name: str
    state: State
    rollout: RolloutSpec | None = None
    """None if it is not valid or names another route. The annotation is then all there is."""
    routers: Service | None = None

    @property
    def key(self) -> RouteKey:
        return RouteKey(self.adapter, key_of(self.route))

    @cached_property
    def noted(self) -> Ownership:
        return self._owners.get(self.name, Ownership())

    @cached_property
    def through_routers(self) -> bool:
        """Whether all of the model's traffic goes to the routers."""
        routers = self.routers or self.noted.routers
        return bool(self._indexes) and all(
            self._rules[index].services & self._own == {routers} for index in self._indexes
        )

    def leads_to(self, service: Service) -> bool:
        return any(service in self._rules[index].services for index in self._indexes)

    def patch(self, split: TrafficSplit) -> ApiCall | None:
        """None if the route is as it should be. Raises Unroutable."""
        self._check()
        ownership = Ownership(
            rules={index: self._rules[index].identity for index in self._indexes},
            services=tuple(split.shares),
            mirror=split.mirror and split.mirror[0],
            routers=self.routers if self.routers in split.shares else None,
        )
        return self._patch(split, ownership)

    def release(self, split: TrafficSplit | None) -> ApiCall | None:
        """Give the route up, on `split` or else as it stands."""
        return self._patch(split if self._indexes else None, None)

    def _patch(self, split: TrafficSplit | None, ownership: Ownership | None) -> ApiCall | None:
        spec = self.route["spec"]
        if split:
            own = self._own | set(split.shares)
            spec = self.adapter.edited(self.route, self._indexes, own, self.noted.mirror, split)
        if spec == self.route["spec"] and ownership == self._owners.get(self.name):
            return None
        owners = self._owners | {self.name: ownership}
        kept = {name: each for name, each in owners.items() if each}
        text = _OWNERS.dump_json(kept, exclude_defaults=True).decode() if kept else None
        # The list of rules is replaced whole, so the version is what saves another's edit.
        metadata = version_guard(self.route) | {"annotations": {OWNERSHIP_ANNOTATION: text}}
        call = self.adapter.kind.patch(key_of(self.route), {"metadata": metadata, "spec": spec})
        # An older definition would drop a mirror's percentage, and so mirror everything.
        return replace(call, path=f"{call.path}&fieldValidation=Strict")

    @cached_property
    def _owners(self) -> dict[str, Ownership]:
        return owners_of(self.route)

    @cached_property
    def _rules(self) -> list[RouteRule]:
        return self.adapter.rules(self.route)

    @cached_property
    def _own(self) -> frozenset[Service]:
        """The Services of this model. A passthrough's is not one."""
        versions = (each for each in self.state.versions if each is not self.state.passthrough)
        services = [version.backend.service for version in versions]
        if rollout := self.rollout:
            services += [each.service for each in (rollout.stable, rollout.candidate) if each]
        return frozenset(filter(None, (*services, *self.noted.services, self.routers)))

    @cached_property
    def _indexes(self) -> list[int]:
        if (named := self._named_rule) is not None:
            return [index for index in self._leading_to(*self._own) if index == named]
        stable = self.rollout.stable.service if self.rollout else None
        if found := {*self._noted_indexes(), *self._leading_to(stable, self.routers)}:
            return sorted(found)
        # The route was replaced whole, by a copy that may be older or newer than spec.stable.
        served = (self.state.serving, *self.state.earlier)
        return next(filter(None, (self._leading_to(v.backend.service) for v in served)), [])

    @property
    def _named_rule(self) -> int | None:
        traffic = self.rollout and self.rollout.traffic
        return traffic.chosen.rule if traffic else None

    def _leading_to(self, *services: Service | None) -> list[int]:
        return [i for i, rule in enumerate(self._rules) if not rule.services.isdisjoint(services)]

    def _noted_indexes(self) -> list[int]:
        """A rule that has moved is known by its identity, and one that was edited by its index."""
        noted = self.noted.rules
        present = [rule.identity for rule in self._rules]
        return [
            index
            for index in self._leading_to(*self._own)
            if present[index] in noted.values() or (index in noted and noted[index] not in present)
        ]

    def _check(self) -> None:
        if not self._indexes:
            rule = "rule" if self._named_rule is None else f"rule {self._named_rule}"
            stable = self.rollout.stable if self.rollout else self.state.serving.backend
            service = stable.service or self.routers
            place = f"the Service {service.name} on port {service.port}" if service else stable.name
            raise Unroutable(f"it has no {rule} that leads to {place}; add that backend")
        identities = {self._rules[index].identity for index in self._indexes}
        for name, other in self._owners.items():
            overlaps = identities & set(other.rules.values()) and self._own & set(other.services)
            if overlaps and self.name not in self._owners:
                raise Unroutable(
                    f"the rollout {name} manages that rule; if it is gone, remove the route's "
                    f"annotation {OWNERSHIP_ANNOTATION}"
                )
