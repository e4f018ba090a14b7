"""What a rollout and its policy must agree on. Each mismatch has the field's path and the fix."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from rampgate.spec.backend import Backend
from rampgate.spec.metrics import PROVIDER_FIELDS, Metric, Primary
from rampgate.spec.policy import Match, PolicySpec
from rampgate.spec.providers import PLACEHOLDERS, names_for
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.sources import ProviderSource

TELL_APART = (
    "give it its own address, path, body or systemPrompt, or to test a version against itself, "
    "a header such as headers: {x-arm: b}"
)
_NO_ROUTER = "and spec.traffic.mode: weights has none"


def mismatches(rollout: RolloutSpec, policy: PolicySpec) -> Iterator[str]:
    if rollout.challengers and not any(stage.bandit for stage in policy.stages):
        yield "spec.challengers: only a bandit stage tries them; add one to the policy"
    if rollout.max_surge and any(stage.bandit for stage in policy.stages):
        yield "spec.maxSurge: a bandit stage cannot wait for pods between its rounds; remove one"
    priced = any(metric.cost for metric in policy.metrics)
    for path, backend in rollout.backend_paths().items():
        if rollout.workload_ref and path != "passthrough":
            if path != "stable":
                continue
            path = "backend"
        if priced and not backend.prices and path != "passthrough":
            yield f"spec.{path}.prices: the policy measures cost; give input and output prices"
        if backend.system_prompt is not None and policy.protocol not in ("openai", "anthropic"):
            yield f"spec.{path}.systemPrompt: needs the policy's protocol: openai or anthropic"
        if backend.include_usage and policy.protocol != "openai":
            yield f"spec.{path}.includeUsage: is only for the policy's protocol: openai"
    yield from _twins_of_stable(rollout)
    yield from unroutable(rollout)
    in_policy = (*_beyond_weights(rollout, policy), *_beyond_providers(rollout, policy))
    yield from (f"{rollout.policy_title}: spec.{line}" for line in in_policy)


def plan_for(policy: PolicySpec, rollout: RolloutSpec | None = None) -> PolicySpec:
    """The copy of the policy that a run keeps. With no router, nothing could count errors."""
    return policy if rollout and rollout.by_weights else policy.with_implied_guardrail()


def same_request(one: Backend, other: Backend) -> bool:
    """Whether the two are sent the same, wherever it goes."""
    return _request(one) == _request(other)


def called_alike(one: Backend, other: Backend) -> bool:
    """Whether the two are sent the same at the same address, and so are one version."""
    return _server(one) == _server(other) and same_request(one, other)


def port_of(backend: Backend) -> int:
    if backend.service:
        return backend.service.port
    url = urlsplit(str(backend.url))
    return url.port or (443 if url.scheme == "https" else 80)


def _server(backend: Backend) -> tuple[str | None, int]:
    return backend.service.name if backend.service else backend.host, port_of(backend)


def _request(backend: Backend) -> tuple[object, ...]:
    prefix = urlsplit(backend.url or "").path
    rewrites = backend.path if isinstance(backend.path, dict) else {}
    if isinstance(backend.path, str):
        prefix += backend.path.rstrip("/")
    headers = {name.lower(): value for name, value in backend.headers.items()}
    return prefix, rewrites, backend.patch, headers


def _twins_of_stable(rollout: RolloutSpec) -> Iterator[str]:
    """A candidate of stable's own name has been copied there. `unroutable` speaks for weights."""
    if rollout.by_weights:
        return
    stable = rollout.stable
    for path, backend in rollout.backend_paths().items():
        is_rival = path != "passthrough" and backend.name != stable.name
        if is_rival and called_alike(backend, stable):
            yield f"spec.{path}: {backend.name} is called exactly as {stable.name} is; {TELL_APART}"


def router_work(backend: Backend) -> list[str]:
    """The backend's fields that only a router can apply."""
    fields = {
        "url": backend.url,
        "headers": backend.headers,
        "tls": backend.tls,
        "path": backend.path,
        "body": backend.body,
        "remove": backend.remove,
        "systemPrompt": backend.system_prompt is not None,
    }
    return [name for name, value in fields.items() if value]


def unroutable(rollout: RolloutSpec) -> Iterator[str]:
    """What the rollout asks for that weights on a route cannot give."""
    if not rollout.by_weights:
        return
    if rollout.passthrough:
        yield f"spec.passthrough: needs a router, {_NO_ROUTER}; give the route a rule for it"
    for path, backend in rollout.backend_paths().items():
        for field in router_work(backend):
            fix = "name a service" if field == "url" else "remove it, or use mode: router"
            yield f"spec.{path}.{field}: needs a router, {_NO_ROUTER}; {fix}"
    if rival := _rival(rollout):
        services = (rollout.stable.service, rival.service)
        if all(services) and services[0] == services[1]:
            yield "spec.candidate.service: is stable's too, so no weight can part them; use another"


def _rival(rollout: RolloutSpec) -> Backend | None:
    """The candidate, unless it has been copied into spec.stable."""
    candidate = rollout.candidate
    return candidate if candidate and candidate.name != rollout.stable.name else None


def _beyond_weights(rollout: RolloutSpec, policy: PolicySpec) -> Iterator[str]:
    if not (rollout.traffic and rollout.by_weights):
        return
    if policy.unit.request is None:
        yield "unit: a route's weights divide requests, not users; write unit: {request: {}}"
    if policy.match != Match():
        yield f"match: needs a router, {_NO_ROUTER}; match in the route's own rule"
    for path, metric in policy.metric_paths():
        if not metric.provider:
            fix = f"use a {' or '.join(PROVIDER_FIELDS)} metric"
            yield f"{path}.{metric.kind}: needs a router, {_NO_ROUTER}; {fix}"
    if not policy.primary and all(each.only_warns for each in policy.guardrails):
        yield "guardrails: with no router, nothing else would judge; add one that can stop the run"
    for index, stage in enumerate(policy.stages):
        if stage.preflight or stage.interleave or stage.bandit:
            yield f"stages[{index}].{stage.kind}: needs a router, {_NO_ROUTER}; remove the stage"
        elif stage.shadow and not rollout.traffic.request_mirror:
            yield (
                f"stages[{index}].shadow: needs the RequestMirror filter, with which some gateways "
                "fail every request; if yours supports it, set spec.traffic.requestMirror: true"
            )


def _beyond_providers(rollout: RolloutSpec, policy: PolicySpec) -> Iterator[str]:
    for path, metric in policy.metric_paths():
        if not metric.provider:
            continue
        for field in ("query", "events", "total"):
            try:
                _check_query(metric.provider, field, rollout)
            except ValueError as error:
                yield f"{path}.{metric.kind}.{field}: {error}"
        if not metric.is_threshold:
            yield from (f"{path}.{line}" for line in _beyond_counters(metric, policy))


def _check_query(source: ProviderSource, field: str, rollout: RolloutSpec) -> None:
    query = getattr(source, field)
    if query is None:
        return
    rival = _rival(rollout)
    arms = [rival] if rival else []
    if field != "query":
        source.check_counter(query)
        arms.append(rollout.stable)
    source.render(query, dict.fromkeys(PLACEHOLDERS, ""))
    rendered = {source.render(query, names_for(("", ""), arm, rollout.stable)) for arm in arms}
    if len(rendered) < len(arms):
        raise ValueError("is the same for both arms; tell them apart with {{service}} or {{name}}")


def _beyond_counters(metric: Metric, policy: PolicySpec) -> Iterator[str]:
    if any(stage.bandit for stage in policy.stages):
        yield f"{metric.kind}: counters compare two arms, and a bandit stage has more; remove one"
    if isinstance(metric, Primary) and (metric.burn_in or metric.covariate):
        field = "burnIn" if metric.burn_in else "covariate"
        yield f"{field}: needs each unit's own values, which counters do not have; remove it"
