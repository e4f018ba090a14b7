"""Gets a kubeconfig user's token or certificate: from its fields, an exec plugin or OIDC.

A way that fails raises UserError. Nothing falls back on another user, or on none.
"""

import base64
import json
import math
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import httpx
import yaml

from rampgate.egress import proxy_for
from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import Object
from rampgate.kube.kubeconfig import Cluster, ExecPlugin, Kubeconfig, User, read_file
from rampgate.kube.tls import trusting

_REREAD_SECONDS = 60
"""Files are read again after this long, since a pod's token and a certificate are rotated."""
_EARLY_SECONDS = 10
"""An ID token counts as expired this long before it is."""
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, slots=True)
class Login:
    authorization: str = field(default="", repr=False)
    """The header's value."""
    certificate: bytes = field(default=b"", repr=False)
    """A client certificate and its key, in PEM."""
    expires: float = math.inf


def log_in(config: Kubeconfig) -> Login:
    """As in kubectl, nothing is sent without TLS, and a plugin runs only for want of all else."""
    user = config.user
    if not config.cluster.uses_tls:
        return Login()
    authorization = _authorization(user)
    certificate = _certificate(user)
    if user.auth_provider and not authorization:
        token = _oidc_token(config)
        return Login(_bearer(token), certificate, _expiry(token))
    if user.exec and not (authorization or certificate):
        return _run_plugin(user.exec, config.cluster)
    return Login(authorization, certificate, time.time() + _REREAD_SECONDS)


def read_named_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(
            f"cannot read {path}, which the kubeconfig names: {error.strerror}"
        ) from None


def _authorization(user: User) -> str:
    if user.token_file and (not user.token or os.path.exists(user.token_file)):
        return _bearer(read_named_file(user.token_file).decode(errors="replace"))
    if user.token:
        return _bearer(user.token)
    if user.username:
        return f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
    return ""


def _bearer(token: str) -> str:
    """An HTTP library would quote a header that it cannot send."""
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UserError("the kubeconfig's token is empty, or holds what a header cannot")
    return f"Bearer {token}"


def _certificate(user: User) -> bytes:
    if not user.has_certificate:
        return b""
    certificate = user.client_certificate_data or read_named_file(user.client_certificate)
    return certificate + b"\n" + (user.client_key_data or read_named_file(user.client_key))


# Exec plugins


def _run_plugin(plugin: ExecPlugin, cluster: Cluster) -> Login:
    """The plugin speaks to the user itself, on standard error."""
    title = f"the kubeconfig's credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise UserError(f"{title} needs a terminal, and standard input is none")
    head = {"kind": "ExecCredential", "apiVersion": plugin.api_version}
    spec: Object = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    variables = {each.name: each.value for each in plugin.env}
    variables["KUBERNETES_EXEC_INFO"] = json.dumps(head | {"spec": spec})
    try:
        done = subprocess.run(
            [plugin.command, *plugin.args],
            env=os.environ | variables,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot run {title}: {error}. {plugin.install_hint}".strip()) from None
    if done.returncode:
        raise UserError(f"{title} failed, with exit status {done.returncode}")
    try:
        return _plugin_login(yaml.safe_load(done.stdout.replace(b"\t", b" ")), head)
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            f"{title} gave no ExecCredential of {plugin.api_version} with a token, or with a "
            "certificate and its key"
        ) from None


def _plugin_login(answer: Object, head: Object) -> Login:
    if answer | head != answer:
        raise ValueError("it is of another kind or version")
    status = answer["status"]
    certificate = ""
    if status.get("clientCertificateData") or not status.get("token"):
        certificate = "\n".join((status["clientCertificateData"], status["clientKeyData"]))
    until = status.get("expirationTimestamp")
    return Login(
        _bearer(status["token"]) if status.get("token") else "",
        certificate.encode(),
        datetime.fromisoformat(str(until)).timestamp() if until else math.inf,
    )


def _cluster_info(cluster: Cluster) -> Object:
    extensions = {each.get("name"): each.get("extension") for each in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority_of(cluster)).decode(),
        "proxy-url": cluster.proxy_url,
    }
    given = {name: value for name, value in info.items() if value}
    return given | {"config": extensions.get(_PLUGIN_EXTENSION)}


def authority_of(cluster: Cluster) -> bytes:
    file = cluster.certificate_authority
    return read_named_file(file) if file else cluster.certificate_authority_data


# OIDC


def _oidc_token(config: Kubeconfig) -> str:
    """New tokens are written back, as kubectl does: a refresh token may serve only once. For the
    same reason the file is read anew."""
    assert config.user_file
    document = read_file(config.user_file)
    try:
        [user] = [each["user"] for each in document["users"] if each["name"] == config.user_name]
        settings = user["auth-provider"]["config"]
        if time.time() > _expiry(settings.get("id-token", "")):
            settings |= _refreshed(settings)
            _replace(config.user_file.resolve(), yaml.safe_dump(document, sort_keys=False))
        return str(settings["id-token"])
    except httpx.TransportError as error:
        raise Unreachable(f"cannot reach the kubeconfig's OIDC issuer: {error}") from None
    except OSError as error:
        raise UserError(f"cannot renew the kubeconfig's OIDC token: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError):
        raise UserError(
            "the kubeconfig's OIDC token has expired, and could not be renewed; log in again"
        ) from None


def _expiry(token: str) -> float:
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"]) - _EARLY_SECONDS
    except (ValueError, LookupError, TypeError):
        return 0.0


def _refreshed(settings: dict[str, str]) -> dict[str, str]:
    form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
    discovery = settings["idp-issuer-url"].rstrip("/") + "/.well-known/openid-configuration"
    authority = base64.b64decode(settings.get("idp-certificate-authority-data", ""))
    if not authority and (file := settings.get("idp-certificate-authority")):
        authority = read_named_file(file)
    proxy = proxy_for(discovery)
    transport = httpx.HTTPTransport(verify=trusting(authority), proxy=proxy)
    with httpx.Client(transport=transport, timeout=15) as client:
        endpoint = client.get(discovery).raise_for_status().json()["token_endpoint"]
        client_id, secret = settings["client-id"], settings.get("client-secret", "")
        answer = client.post(endpoint, data=form, auth=(client_id, secret))
        if not answer.is_success:  # Some issuers want the client's name in the form.
            answer = client.post(
                endpoint, data=form | {"client_id": client_id, "client_secret": secret}
            )
    tokens = answer.raise_for_status().json()
    refresh_token = tokens.get("refresh_token") or form["refresh_token"]
    return {"id-token": tokens["id_token"], "refresh-token": refresh_token}


def _replace(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)
