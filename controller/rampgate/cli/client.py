"""Where a command is aimed: a cluster, or the admin address of a `rampgate run`."""

import contextlib
import getpass
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import quote

from rampgate.errors import Unreachable, UserError
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status

if TYPE_CHECKING:
    import httpx


@dataclass(frozen=True, slots=True)
class ObservedRollout:
    key: Key
    status: Status
    generation: int | None = None

    @property
    def current(self) -> bool:
        """Whether the controller has dealt with the latest spec and every command."""
        observed = self.generation in (None, self.status.observed_generation)
        return observed and not self.status.pending.dump()


class RolloutClient(Protocol):
    namespace: str

    def get(self, name: str) -> ObservedRollout: ...

    def list(self, all_namespaces: bool) -> list[ObservedRollout]: ...

    def command(self, name: str, commands: Commands) -> None: ...

    def reroute(self, name: str) -> str | None:
        """Make a gateway's route follow a rollback, and say what it does now. None where routers
        carry the traffic, and obey by themselves."""

    def recent(self, name: str) -> Sequence[HistoryEntry]:
        """The last few lines of the history. In a cluster, status has them."""

    def whoami(self) -> str | None: ...

    def admin(self) -> contextlib.AbstractContextManager["httpx.Client"]:
        """A client for the admin API, with the user's own rights. Use it through `call`."""


def target_of(
    server: str | None, namespace: str | None, context: str | None, kubeconfig: Path | None
) -> RolloutClient:
    if server:
        return _StandaloneClient(server, namespace or "default")
    return _ClusterClient(kubeconfig, context, namespace)


def path_of(target: RolloutClient, name: str, rest: str = "") -> str:
    return f"/v1/rollouts/{quote(target.namespace, safe='')}/{quote(name, safe='')}{rest}"


def call(client: "httpx.Client", method: str, path: str, **options: Any) -> "httpx.Response":
    """One request to the admin API, with any failure as a UserError."""
    import httpx

    try:
        answer = client.request(method, path, **options)
    except httpx.TransportError as error:
        place = client.base_url.netloc.decode()
        raise Unreachable(f"no answer from {place}: {error or 'it timed out'}") from None
    if answer.is_success:
        return answer
    try:
        detail = str(answer.json()["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"HTTP {answer.status_code}; is this the --admin address?"
    raise (Unreachable if answer.is_server_error else UserError)(detail)


class _StandaloneClient:
    def __init__(self, url: str, namespace: str) -> None:
        import httpx

        self.namespace = namespace
        token = os.environ.get("RAMPGATE_TOKEN", "").strip()
        try:
            self._client = httpx.Client(
                base_url=url if "://" in url else f"http://{url}",
                headers={"authorization": f"Bearer {token}"} if token else {},
                timeout=30,
                verify=url.startswith("https"),  # Loading certificates takes a rollback's time.
            )
        except httpx.InvalidURL as error:
            raise UserError(f"--server: {error}") from None

    def get(self, name: str) -> ObservedRollout:
        answer = call(self._client, "GET", path_of(self, name))
        if "x-rampgate-generation" not in answer.headers:
            raise UserError("that server is not Rampgate's admin address; give --admin's URL")
        status = Status.model_validate_json(answer.content)
        return ObservedRollout(
            Key(self.namespace, name), status, int(answer.headers["x-rampgate-generation"])
        )

    def list(self, all_namespaces: bool) -> list[ObservedRollout]:
        return [
            ObservedRollout(
                Key(item["namespace"], item["name"]), Status.model_validate(item["status"])
            )
            for item in call(self._client, "GET", "/v1/rollouts").json()
            if all_namespaces or item["namespace"] == self.namespace
        ]

    def command(self, name: str, commands: Commands) -> None:
        call(self._client, "POST", path_of(self, name, "/commands"), json=commands.dump())

    def reroute(self, name: str) -> str | None:
        return None

    def recent(self, name: str) -> Sequence[HistoryEntry]:
        answer = call(self._client, "GET", path_of(self, name, "/history"), params={"limit": 12})
        return [HistoryEntry.model_validate(entry) for entry in answer.json()]

    def whoami(self) -> str | None:
        with contextlib.suppress(OSError, KeyError):
            return getpass.getuser()
        return None

    @contextlib.contextmanager
    def admin(self) -> Iterator["httpx.Client"]:
        yield self._client


class _ClusterClient:
    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        from rampgate.kube.rollouts import KubeRollouts

        self._cluster = KubeRollouts(kubeconfig, context, namespace)
        self.namespace = self._cluster.namespace

    def get(self, name: str) -> ObservedRollout:
        return _seen(self._cluster.get(name))

    def list(self, all_namespaces: bool) -> list[ObservedRollout]:
        return [_seen(item) for item in self._cluster.list(all_namespaces)]

    def command(self, name: str, commands: Commands) -> None:
        self._cluster.command(name, commands)

    def reroute(self, name: str) -> str | None:
        item = self._cluster.get(name)
        if not item["spec"].get("traffic"):
            return None
        from rampgate.cluster.routes.rollback import write_rollback

        return write_rollback(self._cluster.api, item)

    def recent(self, name: str) -> Sequence[HistoryEntry]:
        state = self.get(name).status.state
        return state.journal if state else ()

    def whoami(self) -> str | None:
        return self._cluster.whoami()

    def admin(self) -> contextlib.AbstractContextManager["httpx.Client"]:
        return self._cluster.admin()


def _seen(item: dict[str, Any]) -> ObservedRollout:
    from rampgate.kube.rollouts import status_of

    metadata = item["metadata"]
    key = Key(metadata["namespace"], metadata["name"])
    return ObservedRollout(key, status_of(item), metadata["generation"])
