"""Reading and commanding rollouts, in a cluster or at the admin address of a `rampgate run`."""

import contextlib
import getpass
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from rampgate.cli.options import KubeOptions, Location
from rampgate.egress import proxy_for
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
    template: str | None = None
    """The name of the Deployment in its `workloadRef`."""

    @property
    def up_to_date(self) -> bool:
        """Whether the controller has dealt with the latest spec and every command."""
        observed = self.generation in (None, self.status.observed_generation)
        return observed and not self.status.pending.dump()


class RolloutClient(ABC):
    namespace: str

    @abstractmethod
    def get(self, name: str) -> ObservedRollout: ...

    @abstractmethod
    def list(self, all_namespaces: bool) -> list[ObservedRollout]: ...

    @abstractmethod
    def command(self, name: str, commands: Commands) -> None: ...

    @abstractmethod
    def recent_history(self, name: str) -> Sequence[HistoryEntry]:
        """The last few lines of the history. In a cluster, status has them."""

    @abstractmethod
    def username(self) -> str | None: ...

    @abstractmethod
    def admin(self) -> contextlib.AbstractContextManager["httpx.Client"]:
        """A client for the admin API, with the user's own rights. Use it through `call`."""

    def roll_back_route(self, name: str) -> str | None:
        """Make a gateway's route follow a rollback, and say what it does now. None where routers
        carry the traffic, and obey by themselves."""
        return None

    def speaks_of_template(self, rollout: ObservedRollout) -> bool:
        """Whether its status is about its template and that one's ConfigMaps as they are now."""
        return True

    def author(self) -> str | None:
        """The user's name, as a command or a grade can hold it."""
        return (self.username() or "")[:256] or None

    def path(self, name: str, rest: str = "") -> str:
        return f"/v1/rollouts/{quote(self.namespace, safe='')}/{quote(name, safe='')}{rest}"

    def fetch(self, name: str, rest: str, **query: str | int | None) -> "httpx.Response":
        """One GET under a rollout's path in the admin API."""
        given = {field: value for field, value in query.items() if value is not None}
        with self.admin() as admin:
            return call(admin, "GET", self.path(name, rest), params=given)

    def history(self, name: str, limit: int, run: int | None = None) -> Sequence[HistoryEntry]:
        entries = self.fetch(name, "/history", limit=limit, run=run).json()
        return [HistoryEntry.model_validate(entry) for entry in entries]


def connect(location: Location) -> RolloutClient:
    if location.server:
        return _StandaloneClient(location.server, location.namespace or "default")
    return _ClusterClient(location)


def call(
    admin: "httpx.Client", method: str, path: str, allowed: Sequence[int] = (), **options: Any
) -> "httpx.Response":
    """One request to the admin API, with any failure as a UserError, but an `allowed` status."""
    import httpx

    try:
        response = admin.request(method, path, **options)
    except httpx.TransportError as error:
        address = admin.base_url.netloc.decode()
        raise Unreachable(f"no answer from {address}: {error or 'it timed out'}") from None
    if response.is_success or response.status_code in allowed:
        return response
    try:
        detail = str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"HTTP {response.status_code}; is this the --admin address?"
    raise Unreachable(detail) if response.is_server_error else UserError(detail)


class _StandaloneClient(RolloutClient):
    def __init__(self, url: str, namespace: str) -> None:
        import ssl

        import httpx

        self.namespace = namespace
        token = os.environ.get("RAMPGATE_TOKEN", "").strip()
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
            proxy = httpx.Proxy(found) if (found := proxy_for(str(address))) else None
        except (httpx.InvalidURL, ValueError) as error:
            raise UserError(f"--server: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise UserError("--server: must be an address like http://127.0.0.1:8081")
        if not (token.isascii() and token.isprintable()):  # httpx would quote it in its refusal.
            raise UserError("RAMPGATE_TOKEN holds a character that a header cannot")
        # Loading the authorities takes a rollback's time, so plain HTTP trusts none.
        trust = address.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

        def with_query(request: httpx.Request) -> None:
            request.url = request.url.copy_merge_params(address.params)

        self._admin = httpx.Client(
            base_url=address.copy_with(query=None),
            headers={"authorization": f"Bearer {token}"} if token else {},
            timeout=30,
            transport=httpx.HTTPTransport(verify=trust, proxy=proxy),
            event_hooks={"request": [with_query]},
        )

    def get(self, name: str) -> ObservedRollout:
        response = self.fetch(name, "")
        generation = response.headers.get("x-rampgate-generation")
        if generation is None:
            raise UserError("that server is not Rampgate's admin address; give --admin's URL")
        status = Status.model_validate_json(response.content)
        return ObservedRollout(Key(self.namespace, name), status, int(generation))

    def list(self, all_namespaces: bool) -> list[ObservedRollout]:
        items = call(self._admin, "GET", "/v1/rollouts").json()
        statuses = {Key(item["namespace"], item["name"]): item["status"] for item in items}
        return [
            ObservedRollout(key, Status.model_validate(status))
            for key, status in statuses.items()
            if all_namespaces or key.namespace == self.namespace
        ]

    def command(self, name: str, commands: Commands) -> None:
        # A 409 is a refusal, which the sender reads from the status.
        call(self._admin, "POST", self.path(name, "/commands"), (409,), json=commands.dump())

    def recent_history(self, name: str) -> Sequence[HistoryEntry]:
        return self.history(name, limit=12)

    def username(self) -> str | None:
        with contextlib.suppress(OSError, KeyError):
            return getpass.getuser()
        return None

    def admin(self) -> contextlib.AbstractContextManager["httpx.Client"]:
        return contextlib.nullcontext(self._admin)


class _ClusterClient(RolloutClient):
    def __init__(self, kube: KubeOptions) -> None:
        from rampgate.kube.rollouts import KubeRollouts

        self._rollouts = KubeRollouts(kube.kubeconfig, kube.context, kube.namespace)
        self.namespace = self._rollouts.namespace

    def get(self, name: str) -> ObservedRollout:
        return _from_resource(self._rollouts.get(name))

    def list(self, all_namespaces: bool) -> list[ObservedRollout]:
        return [_from_resource(resource) for resource in self._rollouts.list(all_namespaces)]

    def command(self, name: str, commands: Commands) -> None:
        self._rollouts.command(name, commands)

    def recent_history(self, name: str) -> Sequence[HistoryEntry]:
        state = self.get(name).status.state
        return state.journal if state else ()

    def username(self) -> str | None:
        return self._rollouts.whoami()

    def admin(self) -> contextlib.AbstractContextManager["httpx.Client"]:
        return self._rollouts.admin()

    def speaks_of_template(self, rollout: ObservedRollout) -> bool:
        if rollout.template is None:
            return True
        from rampgate.cluster.revisions.template import read_template_status

        api = self._rollouts.api
        return rollout.status.template == read_template_status(api, rollout.key, rollout.template)

    def roll_back_route(self, name: str) -> str | None:
        resource = self._rollouts.get(name)
        if not resource["spec"].get("traffic"):
            return None
        from rampgate.cluster.routes.rollback import write_rollback

        return write_rollback(self._rollouts.api, resource)


def _from_resource(resource: dict[str, Any]) -> ObservedRollout:
    from rampgate.kube.rollouts import status_of

    metadata = resource["metadata"]
    key = Key(metadata["namespace"], metadata["name"])
    template = resource["spec"].get("workloadRef", {}).get("name")
    return ObservedRollout(key, status_of(resource), metadata["generation"], template)
