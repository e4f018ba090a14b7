"""A routing, made ready to be looked up for each request."""

from hashlib import sha256

from rampgate.responses.matching import RequestMatcher
from rampgate.router.backends import BackendTarget, Origin, RoutingContext
from rampgate.router.counters import Role, WorkerCounters
from rampgate.router.settings import RouterSettings
from rampgate.routing import Routing, bucket, unit_key
from rampgate.spec.base import digest
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Version

_REMEMBERED_UNITS = 2**17
_LONGEST_REMEMBERED = 64


class RoutingTable:
    def __init__(
        self,
        routing: Routing,
        settings: RouterSettings,
        origins: dict[str, Origin],
        counts: WorkerCounters,
    ) -> None:
        """`origins` holds the connections of the table before, which are taken over."""
        state, run, trial = routing.state, routing.run, routing.allocation
        plan = run.plan if run else state
        self.routing, self.allocation, self.revision = routing, trial, routing.revision
        self.mark = digest([*settings.key, state.key])[:12].encode()
        self.matches = RequestMatcher(plan.match, plan.protocol).matches
        self.origins: dict[str, Origin] = {}
        self.targets: list[BackendTarget] = []
        self.assigned: dict[bytes, tuple[int, int]] = {}
        around = RoutingContext(
            settings.key.namespace, plan.protocol, self.mark, self.revision, settings.secrets
        )

        def target(version: Version, role: Role) -> BackendTarget:
            # The serving version is the one whose headers and timeout follow the spec.
            version = routing.stable if version.identity == routing.stable.identity else version
            url = version.backend.address(around.namespace)
            origin = self.origins.setdefault(url, origins.get(url) or Origin(url))
            self.targets.append(BackendTarget(version, role, origin, counts.meters[role], around))
            return self.targets[-1]

        self.stable = target(routing.stable, "stable")
        self.unmatched = target(state.passthrough or routing.stable, "unmatched")
        self.preview = target(run.candidate, "preview") if run else None
        arms = list(enumerate(run.arms if run else ()))
        self.shadows = [target(v, "shadow" if arm else "stable-shadow") for arm, v in arms]
        """By arm: for calls whose answers no user sees."""
        self.copied = [self.shadows[arm] for arm in (CANDIDATE, CONTROL) if run]
        """Who gets a copy of a shadowed request: the candidate, then stable for a noise floor."""
        self.serving = {arm: target(v, "candidate" if arm else "stable") for arm, v in arms}
        """By arm: who serves it in a split."""
        for arm, version in arms:
            if version.identity != routing.stable.identity:
                self.serving[arm].fallback = self.stable
        self.serving[UNENROLLED] = self.stable

        splits = trial is not None and trial.mode == "split"
        live = self.serving.values() if splits else [self.stable]
        self.needs_body = any(t.rewrites for t in live) or bool(run and run.plan.unit.json_path)
        """Whether a matched request can be sent on only once it is whole."""
        self.problems: list[str] = []
        self.refresh()

    def refresh(self) -> None:
        for target in self.targets:
            target.refresh()
        self.problems = sorted({target.problem for target in self.targets if target.problem})
        self.impaired = any(target.problem for target in self.serving.values())
        """An arm cannot be called, through no fault of its model."""
        splits = self.allocation and self.allocation.mode == "split" and not self.impaired
        self.split = self.allocation if splits else None
        """The trial, if each arm is to be served by its own backend."""

    def assign(self, text: bytes) -> tuple[int, int]:
        """A unit's key and its arm, which are then in `assigned` for a while."""
        key, trial = unit_key(self.routing.state.key, text), self.allocation
        known = key, trial.arm(bucket(trial.salt, key)) if trial else UNENROLLED
        if len(text) <= _LONGEST_REMEMBERED:
            if len(self.assigned) >= _REMEMBERED_UNITS:
                self.assigned.clear()
            self.assigned[text] = known
        return known

    def admits_tester(self, token: bytes, now: float) -> bool:
        given = sha256(token.strip()).hexdigest()
        return any(p.digest == given and p.expires > now for p in self.routing.state.previews)
