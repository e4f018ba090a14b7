"""A routing, made ready for each request: its unit, the unit's arm, and the arm's backend."""

import re
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from rampgate.responses.json_documents import Unreadable, find, parse_json
from rampgate.responses.matching import RequestMatcher
from rampgate.router.backends import BackendTarget, Origin, RoutingContext
from rampgate.router.counters import Role, WorkerCounters
from rampgate.router.exchange import HttpError, Request, header_pattern, json_text
from rampgate.router.settings import RouterSettings
from rampgate.routing import Routing, bucket, unit_key, unit_text
from rampgate.spec.base import Empty, digest
from rampgate.spec.policy import Unit
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Version

_REMEMBERED_UNITS = 2**17
_LONGEST_REMEMBERED = 64


class RoutingTable:
    def __init__(
        self,
        routing: Routing,
        settings: RouterSettings,
        origins: dict[str, Origin],
        counters: WorkerCounters,
    ) -> None:
        """`origins` are those of the table before, whose connections are taken over."""
        state, run = routing.state, routing.run
        plan = run.plan if run else state
        unit = run.plan.unit if run else Unit(request=Empty())
        self.routing = routing
        self.revision = routing.revision
        self.mark = digest([*settings.key, state.key])[:12].encode()
        self.matches = RequestMatcher(plan.match, plan.protocol).matches
        self.read_unit = _unit_reader(unit)
        self.interleave = run.current.interleave if run else None
        self.assigned: dict[bytes, tuple[int, int]] = {}
        self.origins: dict[str, Origin] = {}
        self._targets: list[BackendTarget] = []
        namespace = settings.key.namespace
        context = RoutingContext(
            namespace, plan.protocol, self.mark, self.revision, settings.secrets, counters
        )

        def target(version: Version, role: Role) -> BackendTarget:
            if version.identity == routing.stable.identity:
                version = routing.stable  # Its headers and timeout follow the spec.
            url = version.backend.address(namespace)
            origin = self.origins.setdefault(url, origins.get(url) or Origin(url))
            self._targets.append(BackendTarget(version, role, origin, context))
            return self._targets[-1]

        self.stable = target(routing.stable, "stable")
        self.unmatched = target(state.passthrough or routing.stable, "unmatched")
        self.preview = target(run.candidate, "preview") if run else None
        self.serving = {UNENROLLED: self.stable}
        """By arm: who serves it in a split."""
        self.shadows: list[BackendTarget] = []
        """By arm: for calls whose responses no user sees."""
        for arm, version in enumerate(run.arms if run else ()):
            self.shadows.append(target(version, "stable-shadow" if arm == CONTROL else "shadow"))
            self.serving[arm] = target(version, "stable" if arm == CONTROL else "candidate")
            if version.identity != routing.stable.identity:
                self.serving[arm].fallback = self.stable
        self.mirrored = [self.shadows[CANDIDATE], self.shadows[CONTROL]] if run else []
        """Who gets a copy of a shadowed request: the candidate, then stable for a noise floor."""

        backends = [version.backend for version in run.arms] if run else []
        patches = [(backend.body or None, backend.system_prompt) for backend in backends]
        self.patches_differ = any(patch != patches[0] for patch in patches)
        """Whether a request that cannot be rewritten would miss what is being compared."""
        self._splits = routing.allocation is not None and routing.allocation.mode == "split"
        live = self.serving.values() if self._splits else [self.stable]
        self.needs_body = any(each.rewrites for each in live) or bool(unit.json_path)
        """Whether a matched request can be sent on only once it is whole."""
        self.refresh()

    def refresh(self) -> None:
        for target in self._targets:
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
    """It gives None, or nothing, for a request that has no id. Of several it gives the first."""
    if unit.header:
        search = header_pattern(unit.header).search
        return lambda request: found[1].strip() if (found := search(request.headers)) else None
    if unit.cookie:
        name = re.escape(unit.cookie.encode())
        return partial(_from_cookie, re.compile(rb"(?:^|;)[ \t]*%b=([^;]*)" % name))
    if unit.query:
        return partial(_from_query, unit.query.encode())
    if unit.json_path:
        return partial(_from_body, unit.json_path)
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


def _from_body(path: str, request: Request) -> bytes | None:
    try:
        found = find(path, parse_json(json_text(request)))
    except (Unreadable, HttpError):
        return None
    return unit_text(found[0]) if found else None
