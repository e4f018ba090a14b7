"""The Gateway API's HTTPRoute and GRPCRoute, whose rules have the same backends and filters."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from rampgate.cluster.routes.adapter import RouteAdapter, RouteRule, Unroutable
from rampgate.cluster.routes.split import TrafficSplit
from rampgate.kube.calls import Kind, Object, dig
from rampgate.spec.backend import Service
from rampgate.spec.base import digest

API_VERSION = "gateway.networking.k8s.io/v1"
_TOTALS = (100, 1000, 10_000, 100_000, 1_000_000)
"""The last is the largest weight that the API allows."""
_ROUNDING = 0.1
"""How far, as a part of itself, a share may be off where the total weight is not ours to choose."""
_ADDRESS = ("group", "kind", "namespace", "name", "port", "weight")
_FAULTS = {
    ("Accepted", "False"): "refuses it",
    ("ResolvedRefs", "False"): "cannot reach one of its backends",
    ("PartiallyInvalid", "True"): "has dropped some of its rules",
}
"""A gateway accepts a route with either of the last two, and fails or misroutes those requests."""


@dataclass(frozen=True, slots=True)
class GatewayApiAdapter:
    kind: Kind

    def rules(self, route: Object) -> list[RouteRule]:
        namespace = route["metadata"]["namespace"]
        return [
            RouteRule(
                rule.get("name") or digest(rule.get("matches")),
                frozenset(filter(None, _weights(rule, namespace))),
            )
            for rule in dig(route, "spec", "rules", default=())
        ]

    def edited(
        self,
        route: Object,
        indexes: list[int],
        own: frozenset[Service],
        mirror: Service | None,
        split: TrafficSplit,
    ) -> Object:
        namespace = route["metadata"]["namespace"]
        rules = list(route["spec"]["rules"])
        for index in indexes:
            rule = _weighted(rules[index], namespace, own, split.shares)
            rules[index] = _mirrored(rule, namespace, mirror, split.mirror)
        spec: Object = route["spec"] | {"rules": rules}
        return spec

    def why_unaccepted(self, route: Object) -> str | None:
        """One gateway is enough: a removed one's entry can stay in the status for ever."""
        generation = route["metadata"]["generation"]
        answers = [
            {
                (condition["type"], condition["status"]): condition
                for condition in parent.get("conditions", ())
                if condition.get("observedGeneration") == generation
            }
            for parent in dig(route, "status", "parents", default=())
        ]
        accepting = [answer for answer in answers if ("Accepted", "True") in answer]
        for answer, fault in itertools.product(accepting or answers, _FAULTS):
            if condition := answer.get(fault):
                cause = condition.get("message") or condition.get("reason")
                return f"its gateway {_FAULTS[fault]} ({cause})"
        return None if accepting else "no gateway has accepted its latest change"


HTTP_ROUTE = GatewayApiAdapter(Kind(API_VERSION, "HTTPRoute", "httproutes"))
GRPC_ROUTE = GatewayApiAdapter(Kind(API_VERSION, "GRPCRoute", "grpcroutes"))
ROUTE_ADAPTERS: dict[str, RouteAdapter] = {"httpRoute": HTTP_ROUTE, "grpcRoute": GRPC_ROUTE}
"""By the field of `spec.traffic` that names a route of the kind."""


def _service(reference: Object, namespace: str) -> Service | None:
    """None for a backend of another kind or namespace."""
    kind = reference.get("group", ""), reference.get("kind", "Service")
    if kind != ("", "Service") or reference.get("namespace", namespace) != namespace:
        return None
    return Service.model_construct(name=reference["name"], port=reference.get("port", 0))


def _weights(rule: Object, namespace: str) -> Counter[Service | None]:
    weights: Counter[Service | None] = Counter()
    for reference in rule.get("backendRefs", ()):
        weights[_service(reference, namespace)] += reference.get("weight", 1)
    return +weights


def _weighted(
    rule: Object, namespace: str, own: frozenset[Service], shares: Mapping[Service, float]
) -> Object:
    before = _weights(rule, namespace)
    ours = {service: weight for service, weight in before.items() if service in own}
    total = sum(ours.values())
    if ours.keys() == shares.keys() and all(
        math.isclose(ours[service] / total, share) for service, share in shares.items()
    ):
        return rule  # However it is written, so that Git's own way of writing it is no drift.
    if len(ours) == len(before):
        weights = _divided(shares, _total_for(min(shares.values())))
    else:
        weights = _within(shares, total)
    return rule | {"backendRefs": _references(rule["backendRefs"], namespace, own, weights)}


def _total_for(share: float) -> int:
    """The least round number of which the share is a whole part. 1 is the API's default."""
    exact = (n for n in (1, *_TOTALS) if math.isclose(share * n, round(share * n)))
    return next(exact, _TOTALS[-1])


def _divided(shares: Mapping[Service, float], total: int) -> dict[Service, int]:
    weights = {service: max(1, round(share * total)) for service, share in shares.items()}
    weights[max(shares, key=shares.__getitem__)] += total - sum(weights.values())
    return weights


def _within(shares: Mapping[Service, float], total: int) -> dict[Service, int]:
    """Beside others' backends, ours keep the weight that they have together."""
    weights = _divided(shares, total)
    for service, share in shares.items():
        if not math.isclose(weights[service] / total, share, rel_tol=_ROUNDING):
            raise Unroutable(
                f"its rule has other backends too, and this model's weight of {total} cannot be "
                f"divided to give {service.name} {share * 100:g}%; multiply the weights by 1,000"
            )
    return weights


def _references(
    before: list[Object], namespace: str, own: frozenset[Service], weights: dict[Service, int]
) -> list[Object]:
    """A new backend gets the filters of the one whose traffic it takes. One that is left with no
    traffic goes, as its Service may be deleted next, unless it has filters that no other has."""
    ours = [each for each in before if _service(each, namespace) in own]
    heaviest = max(ours, key=lambda each: each.get("weight", 1))
    waiting = dict(weights)
    after = []
    for reference in before:
        if (service := _service(reference, namespace)) is None or service not in own:
            after.append(reference)
        else:
            after.append(reference | {"weight": waiting.pop(service, 0)})
    after += [heaviest | service.dump() | {"weight": weight} for service, weight in waiting.items()]
    kept = [_extras(each) for each in after if _service(each, namespace) in weights]
    return [
        each
        for each in after
        if _service(each, namespace) not in own or each["weight"] or _extras(each) not in kept
    ]


def _extras(reference: Object) -> Object:
    return {field: value for field, value in reference.items() if field not in _ADDRESS}


def _mirrored(
    rule: Object, namespace: str, earlier: Service | None, mirror: tuple[Service, float] | None
) -> Object:
    replaced = set(filter(None, (earlier, mirror and mirror[0])))
    before = rule.get("filters", [])
    wanted = [_mirror_filter(*mirror)] if mirror else []
    ours = [
        each
        for each in before
        if each["type"] == "RequestMirror"
        and _service(each["requestMirror"]["backendRef"], namespace) in replaced
    ]
    if ours == wanted:
        return rule
    filters = [each for each in before if each not in ours] + wanted
    rest = {field: value for field, value in rule.items() if field != "filters"}
    return rest | {"filters": filters} if filters else rest


def _mirror_filter(service: Service, share: float) -> Object:
    settings: Object = {"backendRef": {"group": "", "kind": "Service"} | service.dump()}
    total = _total_for(share)
    if total == 100:
        settings["percent"] = round(share * total)
    elif total > 100:
        settings["fraction"] = {"numerator": max(1, round(share * total)), "denominator": total}
    return {"type": "RequestMirror", "requestMirror": settings}
