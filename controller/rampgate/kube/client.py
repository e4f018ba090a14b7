"""The blocking client, and its credentials: which cluster, as whom, by kubectl's rules.

Commands use it, since it starts in half the time that the asyncio client takes.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes.client import Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.client.rest import RESTClientObject
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import ApiCall, Object

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUTS = (5, 15)
"""Seconds to connect, and to wait for an answer."""


@dataclass(frozen=True)
class Credentials:
    configuration: Any
    namespace: str

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    def token(self) -> str | None:
        """The bearer token, renewed if it is due. None for a client certificate."""
        scheme, _, token = self.headers().get("authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else None

    def headers(self) -> dict[str, str]:
        settings = self.configuration.auth_settings().values()
        return {item["key"]: item["value"].strip() for item in settings if item["value"]}


class KubeClient:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        credentials.configuration.retries = urllib3.Retry(1, redirect=False)
        # The warning would come with every call, and the kubeconfig asked for this.
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        self._client = RESTClientObject(credentials.configuration)

    def send(self, call: ApiCall) -> Object:
        """Raises Refused or Unreachable."""
        server = self.credentials.server
        headers = self.credentials.headers() | {"Content-Type": call.content_type}
        try:
            response = self._client.request(
                call.method, server + call.path, headers, call.body, _request_timeout=_TIMEOUTS
            )
            return call.answer(response.status, response.read())
        except (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            raise Unreachable(f"cannot reach the Kubernetes API at {server}: {cause}") from None


def load_credentials(
    kubeconfig: Path | str | None = None, context: str | None = None, namespace: str | None = None
) -> Credentials:
    configuration = Configuration()
    try:
        if files := _files(kubeconfig):
            default_namespace = _from_files(files, context, configuration)
        elif "KUBERNETES_SERVICE_HOST" in os.environ and not context:
            load_incluster_config(configuration)
            default_namespace = _POD_NAMESPACE.read_text().strip()
        else:
            raise UserError(
                "found no kubeconfig; give --kubeconfig or set KUBECONFIG. Commands that "
                "take --server URL can be aimed at a `rampgate run` instead"
            )
    except yaml.YAMLError:  # Its text would quote the file, which holds credentials.
        raise UserError("cannot use the kubeconfig: it is not valid YAML") from None
    except (ConfigException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"cannot use the kubeconfig: {error}") from None
    return Credentials(configuration, namespace or default_namespace)


def _files(kubeconfig: Path | str | None) -> list[str]:
    if kubeconfig and not Path(kubeconfig).expanduser().is_file():
        raise UserError(f"the kubeconfig {kubeconfig} does not exist")
    names = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = (Path(name).expanduser() for name in names if name)
    return [str(path) for path in paths if path.is_file() and path.stat().st_size]


def _from_files(files: list[str], context: str | None, configuration: Any) -> str:
    """Fill in the configuration, and return the context's namespace."""
    merged = KubeConfigMerger(os.pathsep.join(files))
    # The client takes the last file's current context and kubectl the first's. A rollback must
    # go to the cluster that kubectl shows.
    current = (config.get("current-context") for config in merged.config_files.values())
    context = context or next(filter(None, current), None)
    known = [item["name"] for item in merged.config.value["contexts"]]
    if context not in known:
        missing = f"no context {context}" if context else "no current context"
        raise UserError(f"the kubeconfig has {missing}; give --context, one of {', '.join(known)}")
    loader = KubeConfigLoader(
        merged.config, context, config_base_path=None, config_persister=merged.save_changes
    )
    loader.load_and_set(configuration)
    return str(loader.current_context["context"].get("namespace") or "default")
