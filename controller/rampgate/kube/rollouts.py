"""ModelRollouts as the commands see them. All but `admin` works with the controller down.

`rampgate rollback` starts through this file, so it imports nothing slow.
"""

import builtins
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import (
    ROLLOUTS,
    ApiCall,
    ApiRefused,
    Kind,
    Object,
    dig,
    key_of,
    version_guard,
)
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.lifecycle.command_queue import with_commands
from rampgate.spec.resources import Key
from rampgate.spec.status import CommandSet, Status

if TYPE_CHECKING:
    import httpx


_SELF_REVIEWS = Kind("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
COMMAND_TRIES = 50
KEEPS_CHANGING = "the rollout keeps changing, so the command was not left; send it again"
NOT_INSTALLED = "this cluster has no ModelRollouts; install them with `kubectl apply -k manifests`"


class KubeRollouts:
    """Every method raises UserError, and Unreachable where asking again may help."""

    def __init__(
        self,
        kubeconfig: Path | str | None = None,
        context: str | None = None,
        namespace: str | None = None,
    ) -> None:
        self.api = KubeClient(load_credentials(kubeconfig, context, namespace))
        self.namespace = self.api.credentials.namespace

    def get(self, name: str) -> Object:
        """The whole ModelRollout. `status_of` reads its status."""
        return self._send(ApiCall("GET", ROLLOUTS.path(*self._key(name))), name)

    def list(self, all_namespaces: bool = False) -> builtins.list[Object]:
        call = ROLLOUTS.list("" if all_namespaces else self.namespace)
        return builtins.list(self._send(call)["items"])

    def command(self, name: str, commands: CommandSet) -> None:
        for _ in range(COMMAND_TRIES):
            try:
                self._send(command_call(self.get(name), commands), name)
                return
            except ApiRefused as error:
                if error.code != 409:
                    raise
        raise Unreachable(KEEPS_CHANGING)

    def whoami(self) -> str | None:
        try:
            review = self.api.send(_SELF_REVIEWS.create(_SELF_REVIEWS.new(Key("", ""))))
        except UserError:  # A rollback does not need its sender's name.
            return None
        name: str | None = dig(review, "status", "userInfo", "username")
        return name

    def admin(self) -> AbstractContextManager["httpx.Client"]:
        """A client for the admin API, whose requests carry the caller's own identity."""
        from rampgate.kube.port_forward import admin_client  # It imports httpx.

        return admin_client(self.api)

    def _key(self, name: str) -> Key:
        if not name.strip("."):
            raise UserError(f"{name!r} is no name of a rollout")
        return Key(self.namespace, name)

    def _send(self, call: ApiCall, name: str = "") -> Object:
        try:
            return self.api.send(call)
        except ApiRefused as error:
            if error.code != 404:
                raise
            if not name or ROLLOUTS.plural not in str(error):
                raise UserError(NOT_INSTALLED) from None
            raise UserError(
                f"there is no rollout {name} in namespace {self.namespace}; "
                "`rampgate list -A` shows them all"
            ) from None


def command_call(rollout: Object, commands: CommandSet) -> ApiCall:
    """Refused with 409 if the rollout has changed since it was read. Fields that a command leaves
    out are sent as null, or the one whose place it takes would lend it its own."""
    waiting = with_commands(status_of(rollout), commands)
    fields = waiting and waiting.model_dump(mode="json") | {"queue": waiting.dump().get("queue")}
    changes = {"metadata": version_guard(rollout), "status": {"commands": fields}}
    return ROLLOUTS.patch(key_of(rollout), changes, "status")


def read_status(rollout: Object) -> tuple[Status, tuple[str, ...]]:
    """The status, and the fields that are left out as not valid. People patch it by hand, and a
    fault in one field or command must not hide a rollback that waits beside it."""
    raw = dict(dig(rollout, "status", default={}))
    try:
        return Status.model_validate(raw), ()
    except ValidationError as error:
        paths = [[str(step) for step in item["loc"]] for item in error.errors()]
    dropped = {".".join(path[: 2 if path[0] == "commands" else 1]) for path in paths}
    commands = dig(raw, "commands", default={}).items()
    raw["commands"] = {name: value for name, value in commands if f"commands.{name}" not in dropped}
    kept = {name: value for name, value in raw.items() if name not in dropped}
    return Status.model_validate(kept), tuple(sorted(dropped))


def status_of(rollout: Object) -> Status:
    return read_status(rollout)[0]
