"""A routing, made ready for each request: its unit, the unit's arm, and the arm's backend."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from rampgate.responses.matching import RequestMatcher
from rampgate.router.backends import BackendTarget, RoutingContext
from rampgate.router.counters import Role, WorkerCounters
from rampgate.router.exchange import Request, header_pattern
from rampgate.router.origins import Origin
from rampgate.router.settings import RouterSettings
from rampgate.routing import Routing, bucket, fallback_of, holders_of, unit_key
from rampgate.spec.backend import Tls
from rampgate.spec.base import Empty, digest
from rampgate.spec.policy import Unit
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Version

_REMEMBERED_UNITS = 2**17
_LONGEST_REMEMBERED = 64

Origins = dict[tuple[str, Tls | None], Origin]
"""By address and TLS settings, since a connection serves only those that it was opened with."""


class Holders:
    """The versions that may hold what a request names, in the order in which they are asked."""

    def __init__(
        self,
        routing: Routing,
        versions: list[Version],
        new_target: Callable[[Version, Role], BackendTarget],
        matched: bool,
    ) -> None:
        """Only a `matched` request is rewritten."""
        self._new_target = new_target
        arms = routing.run.arms if routing.run else ()
        self._current = [version.backend for version in (routing.stable, *arms)]
        self._roles: list[tuple[Version, Role]] = []
        for version in versions:
            if version is routing.state.passthrough or not matched:
                self._roles.append((version, "unmatched"))
            else:
                self._roles.append((version, "candidate" if version in arms[1:] else "stable"))

    def besides(self, asked: BackendTarget) -> Iterator[BackendTarget]:
        """Each is made when it is needed, so an old version's missing Secret troubles no run."""
        for version, role in self._roles:
            if version.backend != asked.backend:
                target = self._new_target(version, role)
                if not target.problem:
                    yield target

    def is_retired(self, target: BackendTarget) -> bool:
        """Whether it is neither stable nor in the run, so that it may be gone for good."""
        return target.backend not in self._current


class RoutingTable:
    def __init__(
        self,
        routing: Routing,
        settings: RouterSettings,
        origins: Origins,
        counters: WorkerCounters,
    ) -> None:
        """`origins` are those of the table before, whose connections are taken over."""
        state, run = routing.state, routing.run
        plan = run.plan if run else state
        unit = run.plan.unit if run else Unit(request=Empty())
        self.routing = routing
        self.revision = routing.revision
        self.mark = digest([*settings.key, state.key])[:12].encode()
        arms = run.arms if run else ()
        keeps_embeddings = not routing.stable.skips_embeddings
        matcher = RequestMatcher(plan.match, plan.protocol, keeps_embeddings)
        self.matches = matcher.matches
        self.matches_model = matcher.matches_model
        self.takes_part: Callable[[bytes, bytes], bool] | None = None
        """Set where stable keeps a wider match than the run has."""
        if keeps_embeddings and plan.protocol == "openai" and any(v.skips_embeddings for v in arms):
            self.takes_part = RequestMatcher(plan.match, plan.protocol, embeddings=False).matches
        self.read_unit = _unit_reader(unit)
        self.unit_path = unit.json_path
        self.interleave = run.current.interleave if run else None
        self.assigned: dict[bytes, tuple[int, int]] = {}
        self.origins: Origins = {}
        self._targets: list[BackendTarget] = []
        namespace = settings.key.namespace
        context = RoutingContext(
            namespace, plan.protocol, self.mark, self.revision, settings.secrets, counters
        )

        def new_target(version: Version, role: Role) -> BackendTarget:
            if version.identity == routing.stable.identity:
                version = routing.stable  # Its headers and timeout follow the spec.
            key = version.backend.address(namespace), version.backend.tls
            if key not in self.origins:
                self.origins[key] = origins.get(key) or Origin(*key, settings.secrets)
            origin = self.origins[key]
            return BackendTarget(version, role, origin, context)

        def target(version: Version, role: Role) -> BackendTarget:
            self._targets.append(new_target(version, role))
            return self._targets[-1]

        self.stable = target(routing.stable, "stable")
        self.unmatched = target(state.passthrough or routing.stable, "unmatched")
        self.preview = target(run.candidate, "preview") if run else None
        self.serving = {UNENROLLED: self.stable}
        """By arm: who serves it in a split."""
        self.unpatched = {UNENROLLED: self.unmatched}
        """By arm: the same, for a request that is not to be rewritten."""
        self.shadows: list[BackendTarget] = []
        """By arm: for calls whose responses no user sees."""
        for arm, version in enumerate(arms):
            self.shadows.append(target(version, "stable-shadow" if arm == CONTROL else "shadow"))
            self.serving[arm] = target(version, "stable" if arm == CONTROL else "candidate")
            self.unpatched[arm] = target(version, "unmatched")
            if version.identity != routing.stable.identity:
                self.serving[arm].fallback = self.stable
                self.unpatched[arm].fallback = self.unmatched
        self._previous: list[BackendTarget] = []
        """Apart from the others, so that an old version's missing Secret troubles no run."""
        if previous := fallback_of(routing):
            self._previous = [new_target(previous, "stable"), new_target(previous, "unmatched")]
            self._fall_back_to(*self._previous)
        self.mirrored = [self.shadows[CANDIDATE], self.shadows[CONTROL]] if run else []
        """Who gets a copy of a shadowed request: the candidate, then stable for a noise floor."""
        self.mirrored_patches = [each.backend.body for each in self.mirrored if each.backend.body]

        self.holders = self.unmatched_holders = None
        if len(holders := holders_of(routing)) > 1 or state.previews:
            self.holders = Holders(routing, holders, new_target, matched=True)
            self.unmatched_holders = Holders(routing, holders, new_target, matched=False)

        patches = [version.backend.patch for version in arms]
        self.patches_differ = any(patch != patches[0] for patch in patches)
        """Whether a request that cannot be rewritten would miss what is being compared."""
        self._splits = routing.allocation is not None and routing.allocation.mode == "split"
        live = self.serving.values() if self._splits else [self.stable]
        self.reads_body = bool(
            unit.json_path or plan.match.models or (self._splits and self.patches_differ)
        )
        """Whether a matched request is routed, or counted, by what its body says."""
        self.needs_body = self.reads_body or any(each.rewrites for each in live)
        """Whether it can be sent on only once it is whole."""
        self.refresh()

    def _fall_back_to(self, matched: BackendTarget, unmatched: BackendTarget) -> None:
        for targets, previous in ((self.serving, matched), (self.unpatched, unmatched)):
            for target in targets.values():
                if target.identity == self.routing.stable.identity:
                    target.previous = previous

    def refresh(self) -> None:
        for target in (*self._targets, *self._previous):
            target.refresh()
        self.problems = sorted({target.problem for target in self._targets if target.problem})
        self.impaired = any(target.problem for target in self.serving.values())
        """An arm cannot be called, through no fault of its model."""
        self.split = self.routing.allocation if self._splits and not self.impaired else None
        """The allocation, if each arm is to be served by its own backend."""

    def assign(self, unit_id: bytes) -> tuple[int, int]:
        """A unit's key and its arm, which are then in `assigned` for a while."""
        allocation = self.routing.allocation
        key = unit_key(self.routing.state.key, unit_id)
        arm = allocation.arm(bucket(allocation.salt, key)) if allocation else UNENROLLED
        if len(unit_id) <= _LONGEST_REMEMBERED:
            if len(self.assigned) >= _REMEMBERED_UNITS:
                self.assigned.clear()
            self.assigned[unit_id] = key, arm
        return key, arm

    def admits_tester(self, token: bytes, now: float) -> bool:
        given = sha256(token.strip()).hexdigest()
        return any(p.digest == given and p.expires > now for p in self.routing.state.previews)


def _unit_reader(unit: Unit) -> Callable[[Request], bytes | None]:
    """It gives None, or nothing, for a request that has no id outside its body. Of several it
    gives the first."""
    if unit.header:
        search = header_pattern(unit.header).search
        return lambda request: found[1].strip() if (found := search(request.headers)) else None
    if unit.cookie:
        name = re.escape(unit.cookie.encode())
        return partial(_from_cookie, re.compile(rb"(?:^|;)[ \t]*%b=([^;]*)" % name))
    if unit.query:
        return partial(_from_query, unit.query.encode())
    if unit.json_path:
        return lambda request: None
    return lambda request: request.id


def _from_cookie(pattern: re.Pattern[bytes], request: Request) -> bytes | None:
    found = pattern.search(b";".join(header_pattern("cookie").findall(request.headers)))
    return unquote_to_bytes(found[1].strip().strip(b'"')).strip() if found else None


def _from_query(name: bytes, request: Request) -> bytes | None:
    for pair in request.target.partition(b"?")[2].replace(b"+", b" ").split(b"&"):
        key, _, value = pair.partition(b"=")
        if unquote_to_bytes(key) == name:
            return unquote_to_bytes(value).strip()
    return None
