"""The YAML file of `rampgate run`, as it last was valid, and when an edit of it counts."""

import time
from pathlib import Path

from rampgate.errors import UserError
from rampgate.lifecycle.admission import refusals
from rampgate.spec.load import resources_in
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.yaml_files import parse_documents, read_bytes

SETTLE_SECONDS = 1.5
"""How long an edit must stand before it counts. Half a file can be a valid one."""
CUT_SHORT_SECONDS = 4.0
"""The same for a file that is missing, or is only the start of what it was."""


class RolloutFile:
    def __init__(self, path: Path, last_served: Key | None) -> None:
        """A file that is not valid is an error, unless it has `last_served` a rollout."""
        self._path = path
        self._content = self._seen = self._read()
        self._seen_at = time.monotonic()
        self.rollout: RolloutSpec | None = None
        self.policy: PolicySpec | None = None
        self.problem: str | None = None
        try:
            self.key, self.rollout, self.policy = self._parse()
        except UserError as error:
            if last_served is None:
                raise
            self.key = last_served
            self.problem = str(error)

    @property
    def settling(self) -> bool:
        return self._seen != self._content

    def reload(self, saved: bool = False) -> bool:
        """Whether an edit has come to count. `saved` says that its author has finished."""
        now = time.monotonic()
        if (content := self._read()) != self._seen:
            self._seen = content
            self._seen_at = now
        wait = 0 if saved else SETTLE_SECONDS
        if self._content.startswith(content):
            wait = CUT_SHORT_SECONDS
        if not self.settling or now < self._seen_at + wait:
            return False
        self._content = content
        try:
            key, rollout, policy = self._parse()
            if key != self.key:
                raise UserError(f"{self._path}: now names {key.name}; restart to serve that")
        except UserError as error:
            self.problem = str(error)
        else:
            self.rollout = rollout
            self.policy = policy
            self.problem = None
        return True

    def _read(self) -> bytes:
        try:
            return read_bytes(self._path)
        except UserError:
            return b""

    def _parse(self) -> tuple[Key, RolloutSpec, PolicySpec]:
        path = self._path
        content = self._content or read_bytes(path)  # Which says why it cannot be read.
        resources = resources_in(parse_documents(content, str(path)), str(path))
        if (count := len(resources.rollouts)) != 1:
            raise UserError(
                f"{path}: holds {count} ModelRollouts, and one address serves exactly one"
            )
        [(key, rollout)] = resources.rollouts.items()
        policy = resources.policy_of(key)
        if rollout.workload_ref:
            raise UserError(
                f"{path}: spec.workloadRef: needs a cluster, where revisions are made of that "
                "Deployment; apply the file with kubectl, or name a stable and a candidate"
            )
        if policy is None:
            raise UserError(f"{path}: spec.policy: there is no {rollout.policy_title}; add it")
        if rollout.traffic:
            raise UserError(f"{path}: spec.traffic: routes exist only in a cluster; remove it")
        if found := refusals(rollout, policy):
            raise UserError("\n".join(f"{path}: {line}" for line in found))
        return Key("default", key.name), rollout, policy
