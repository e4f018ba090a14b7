"""The Kubernetes library's loader, put right where it differs from kubectl.

A rollback must go to the cluster that kubectl shows, as the user that kubectl would be. By itself
the loader takes the last file's context, passes over what it does not know, and goes on as nobody
when a plugin fails.
"""

import base64
import contextlib
import math
import os
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import yaml
from kubernetes.client import Configuration
from kubernetes.config import load_incluster_config
from kubernetes.config.exec_provider import ExecProvider
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader, KubeConfigMerger

from rampgate.errors import UserError
from rampgate.kube.calls import Object, dig

POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_SECONDS = 60
"""Files are read again after this long, since a pod's token and a certificate are rotated."""
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_CREDENTIALS = {"token", "tokenFile", "username", "client-certificate", "client-certificate-data"}
_EXCLUSIVE = (
    ("certificate-authority", "certificate-authority-data"),
    ("certificate-authority", "insecure-skip-tls-verify"),
    ("certificate-authority-data", "insecure-skip-tls-verify"),
    ("client-certificate", "client-certificate-data"),
    ("client-key", "client-key-data"),
    ("token", "username"),
    ("exec", "auth-provider"),
)


@dataclass(frozen=True, slots=True)
class Login:
    configuration: Any = field(repr=False)
    """The library's, for its TLS settings."""
    authorization: str = field(repr=False)
    """The header's value, or empty."""
    expires: float


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    """The chosen context, with the entries that it names."""

    cluster: Object
    user: Object = field(repr=False)
    namespace: str
    save: Callable[[], None] = lambda: None
    """Writes renewed OIDC tokens back, as kubectl does: a refresh token may serve only once."""

    def impersonation(self) -> list[tuple[str, str]]:
        return _impersonation(self.user)

    def log_in(self) -> Login:
        """As in kubectl, nothing is sent without TLS, and a plugin runs for want of all else."""
        user = dict(self.user) if self.cluster["server"].startswith("https") else {}
        expires = time.time() + _REREAD_SECONDS
        configuration = Configuration()
        with _understood():
            if (plugin := user.pop("exec", None)) and not user.keys() & _CREDENTIALS:
                given, expires = _run_plugin(plugin, self.cluster)
                user |= given
            if user.keys() & {"token", "tokenFile"}:
                user.pop("auth-provider", None)
            if os.path.exists(user.get("tokenFile", "")):
                user.pop("token", None)
            with _checking_the_issuer(dig(user, "auth-provider", "config", default={})):
                KubeConfigLoader(_document(self.cluster, user)).load_and_set(configuration)
            self.save()
        authorization = configuration.api_key.get("BearerToken", "").strip()
        if user.keys() & {"token", "tokenFile", "auth-provider"} and " " not in authorization:
            raise UserError("the kubeconfig's user has no valid token; log in again")
        if not (authorization.isascii() and authorization.isprintable()):
            # An HTTP library would quote it in its refusal.
            raise UserError("the kubeconfig's token holds a character that a header cannot")
        return Login(configuration, authorization, expires)


def load_kubeconfig(path: Path | str | None, context: str | None) -> Kubeconfig:
    with _understood():
        merged = KubeConfigMerger(os.pathsep.join(_files(path)))
        current = (config.get("current-context") for config in merged.config_files.values())
        context = context or next(filter(None, current), None)
        if not (context or path) and _in_pod():
            return _of_pod()
        if not merged.config:
            raise UserError(
                "found no kubeconfig; give --kubeconfig or set KUBECONFIG. Commands that "
                "take --server URL can be aimed at a `rampgate run` instead"
            )
        known = [item["name"] for item in merged.config.value["contexts"]]
        if context is None or context not in known:
            missing = f"no context {context}" if context else "no current context"
            names = ", ".join(known)
            raise UserError(f"the kubeconfig has {missing}; give --context, one of {names}")
        chosen = _entry(merged, "context", context)
        cluster = _entry(merged, "cluster", chosen["cluster"])
        user = _entry(merged, "user", chosen["user"]) if "user" in chosen else {}
        if fault := _fault(cluster, user):
            raise UserError(f"cannot use the kubeconfig: the context {context} has {fault}")
        scheme, _, rest = cluster["server"].partition(":")
        cluster["server"] = f"{scheme.lower()}:{rest.partition('?')[0].rstrip('/')}"
        namespace = chosen.get("namespace") or (_pod_namespace() if _in_pod() else "default")
        return Kubeconfig(cluster, user, str(namespace), merged.save_changes)


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except yaml.YAMLError:  # Its text would quote the file, which holds credentials.
        raise UserError("cannot use the kubeconfig: it is not valid YAML") from None
    except Exception as error:  # The library checks little, and lets its own libraries' errors by.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        # It names an entry by all that the entry holds.
        raise UserError(f"cannot use the kubeconfig: {cause.partition('/{')[0]}") from None


def _files(given: Path | str | None) -> list[str]:
    if given and not Path(given).expanduser().exists():
        raise UserError(f"the kubeconfig {given} does not exist")
    names = str(given or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = (Path(os.path.expanduser(name)) for name in names if name)
    return [
        str(path) for path in paths if path.is_fifo() or (path.is_file() and path.stat().st_size)
    ]


def _entry(merged: Any, kind: str, name: str) -> Object:
    """Without its empty fields, and with paths that do not depend on where its file is."""
    if not (node := merged.config[f"{kind}s"].get_with_name(name, safe=True)):
        raise UserError(f"the kubeconfig has no {kind} {name}, which its context names")
    folder = os.path.dirname(os.path.abspath(node.path))
    fields = {key: value for key, value in (node.value.get(kind) or {}).items() if value}
    fields |= {key: os.path.join(folder, fields[key]) for key in _PATHS if key in fields}
    if "/" in (command := dig(fields, "exec", "command", default="")):
        fields["exec"] = fields["exec"] | {"command": os.path.join(folder, command)}
    return fields


def _fault(cluster: Object, user: Object) -> str | None:
    """What kubectl refuses too."""
    given = cluster.keys() | user.keys()
    server = urlsplit(cluster.get("server", ""))
    if server.scheme not in ("http", "https") or not server.hostname or server.port == 0:
        return "no server like https://host:6443"
    if urlsplit(cluster.get("proxy-url", "http:")).scheme not in ("http", "https", "socks5"):
        return "a proxy-url that does not begin with http://, https:// or socks5://"
    if cluster.get("insecure-skip-tls-verify", True) is not True:
        return "an insecure-skip-tls-verify that is neither true nor false"
    if both := next((pair for pair in _EXCLUSIVE if given.issuperset(pair)), None):
        return f"both {' and '.join(both)}; keep only one"
    if given & {"as-uid", "as-groups", "as-user-extra"} and "as" not in given:
        return "as-uid, as-groups or as-user-extra, which need a user in `as`"
    lists = [user.get("as-groups", []), *user.get("as-user-extra", {}).values()]
    if not all(isinstance(each, list) for each in lists) or not all(
        isinstance(name, str) and name.isprintable() for _, name in _impersonation(user)
    ):
        return "a wrong form: `as` and its kin must be names, and its groups and extras lists"
    if (provider := dig(user, "auth-provider", "name", default="oidc")) != "oidc":
        return f"the auth-provider {provider}, which kubectl has dropped; use an exec plugin"
    return None


def _impersonation(user: Object) -> list[tuple[str, str]]:
    """The headers for `as` and its kin."""
    named = {"Impersonate-User": user.get("as"), "Impersonate-Uid": user.get("as-uid")}
    headers = [(name, value) for name, value in named.items() if value]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups", ())]
    for name, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    return headers


def _document(cluster: Object, user: Object) -> Object:
    return {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }


def _run_plugin(plugin: Object, cluster: Object) -> tuple[Object, float]:
    """What it gives, as a user's fields, and when that expires."""
    told = dict(cluster)
    if file := told.pop("certificate-authority", None):
        told["certificate-authority-data"] = base64.b64encode(Path(file).read_bytes()).decode()
    try:
        status = ExecProvider(ConfigNode("exec", plugin), None, ConfigNode("cluster", told)).run()
        fields = {"token": status["token"]} if status.get("token") else {}
        if status.get("clientCertificateData") or not fields:
            for part in ("certificate", "key"):
                pem = status[f"client{part.title()}Data"].encode()
                fields[f"client-{part}-data"] = base64.b64encode(pem).decode()
    except Exception as error:
        cause = "it gave no token, and no certificate" if isinstance(error, KeyError) else error
        hint = plugin.get("installHint", "") if isinstance(error, OSError) else ""
        message = f"the credential plugin {plugin.get('command')} failed: {cause}\n{hint}"
        raise UserError(" ".join(message.split())) from None
    until = status.get("expirationTimestamp")
    return fields, datetime.fromisoformat(until).timestamp() if until else math.inf


@contextlib.contextmanager
def _checking_the_issuer(oidc: Object) -> Iterator[None]:
    """Where no authority is named, the loader would renew a token with no check of certificates."""
    if not oidc or oidc.keys() & {"idp-certificate-authority", "idp-certificate-authority-data"}:
        yield
        return
    import certifi

    oidc["idp-certificate-authority"] = ssl.get_default_verify_paths().cafile or certifi.where()
    try:
        yield
    finally:
        del oidc["idp-certificate-authority"]


def _in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (POD_ACCOUNT / "token").exists()


def _of_pod() -> Kubeconfig:
    configuration = Configuration()
    load_incluster_config(configuration)
    cluster = {"server": configuration.host, "certificate-authority": configuration.ssl_ca_cert}
    return Kubeconfig(cluster, {"tokenFile": str(POD_ACCOUNT / "token")}, _pod_namespace())


def _pod_namespace() -> str:
    return os.environ.get("POD_NAMESPACE") or (POD_ACCOUNT / "namespace").read_text().strip()
