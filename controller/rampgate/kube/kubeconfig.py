"""Finds and merges kubeconfig files by kubectl's rules, and refuses what kubectl refuses.

A rollback must go to the cluster that kubectl shows, as the user that kubectl would be.
"""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.alias_generators import to_camel

from rampgate.errors import UserError
from rampgate.kube.calls import Object

POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def _beside_its_file(path: str, info: ValidationInfo) -> str:
    return path and os.path.join((info.context or {}).get("folder", ""), path)


RelativePath = Annotated[str, AfterValidator(_beside_its_file)]
Base64 = Annotated[bytes, AfterValidator(base64.b64decode)]


class _Entry(BaseModel):
    """As in kubectl, an unknown field is passed over, and a null is an absent field."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), frozen=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    def _not_both(self, *pairs: tuple[str, str]) -> None:
        for pair in pairs:
            if all(getattr(self, name) for name in pair):
                raise ValueError(f"has {' and '.join(pair).replace('_', '-')}; keep only one")


class Cluster(_Entry):
    server: str
    certificate_authority: RelativePath = ""
    certificate_authority_data: Base64 = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[Object, ...] = ()

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.server).scheme == "https"

    @model_validator(mode="after")
    def _usable(self) -> Self:
        parts = urlsplit(self.server)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("needs a server like https://host:6443")
        if self.proxy_url and urlsplit(self.proxy_url).scheme not in ("http", "https", "socks5"):
            raise ValueError("needs a proxy-url that begins with http://, https:// or socks5://")
        self._not_both(
            ("certificate_authority", "certificate_authority_data"),
            ("certificate_authority", "insecure_skip_tls_verify"),
            ("certificate_authority_data", "insecure_skip_tls_verify"),
        )
        return self


class Variable(_Entry):
    name: str
    value: str = ""


class ExecPlugin(_Entry):
    model_config = ConfigDict(alias_generator=to_camel)

    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    command: Annotated[
        str,
        AfterValidator(lambda name, info: _beside_its_file(name, info) if "/" in name else name),
    ]
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class AuthProvider(_Entry):
    name: str
    config: dict[str, str] = Field(default_factory=dict)


class User(_Entry):
    token: str = ""
    token_file: RelativePath = Field("", alias="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: RelativePath = ""
    client_certificate_data: Base64 = b""
    client_key: RelativePath = ""
    client_key_data: Base64 = b""
    exec: ExecPlugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self._not_both(
            ("token", "username"),
            ("exec", "auth_provider"),
            ("client_certificate", "client_certificate_data"),
            ("client_key", "client_key_data"),
        )
        if self.has_certificate and not (self.client_key or self.client_key_data):
            raise ValueError("has a client certificate and no client-key")
        if (self.as_uid or self.as_groups or self.as_user_extra) and not self.as_user:
            raise ValueError("has as-uid, as-groups or as-user-extra, which need a user in `as`")
        if self.auth_provider and self.auth_provider.name != "oidc":
            raise ValueError(
                f"has the auth-provider {self.auth_provider.name}, which kubectl has dropped too; "
                "use your cloud's exec plugin"
            )
        return self


class _Context(_Entry):
    cluster: str
    user: str = ""
    namespace: str = ""


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    """The chosen context, with what it names."""

    cluster: Cluster
    user: User
    namespace: str
    user_name: str = ""
    user_file: Path | None = None


def load_kubeconfig(path: Path | str | None, context_name: str | None) -> Kubeconfig:
    files = {file: read_file(file) for file in _paths(path)}
    current = (
        str(each["current-context"]) for each in files.values() if each.get("current-context")
    )
    context_name = context_name or next(current, None)
    if not (context_name or path) and _in_pod():
        return _of_pod()
    if not files:
        raise UserError(
            "found no kubeconfig; give --kubeconfig or set KUBECONFIG. Commands that "
            "take --server URL can be aimed at a `rampgate run` instead"
        )
    contexts = _merged(files, "context")
    if context_name is None or context_name not in contexts:
        missing = f"no context {context_name}" if context_name else "no current context"
        known = ", ".join(contexts)
        raise UserError(f"the kubeconfig has {missing}; give --context, one of {known}")
    context, _ = _entry(_Context, files, "context", context_name)
    cluster, _ = _entry(Cluster, files, "cluster", context.cluster)
    user, file = _entry(User, files, "user", context.user) if context.user else (User(), None)
    namespace = context.namespace or (_pod_namespace() if _in_pod() else "default")
    return Kubeconfig(cluster, user, namespace, context.user, file)


def read_file(path: Path) -> Object:
    try:
        text = path.read_bytes()
        # JSON may be indented with tabs, which YAML forbids.
        document = json.loads(text) if text.startswith(b"{\n\t") else yaml.safe_load(text) or {}
    except OSError as error:
        raise UserError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError):  # Its text would quote credentials.
        document = None
    if not isinstance(document, dict):
        raise UserError(f"cannot use the kubeconfig {path}: it is not valid YAML")
    return document


def _paths(given: Path | str | None) -> list[Path]:
    if given and not Path(given).expanduser().exists():
        raise UserError(f"the kubeconfig {given} does not exist")
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = (os.path.expanduser(name) for name in ([given] if given else listed) if name)
    return [Path(path).absolute() for path in paths if os.path.exists(path)]


def _merged(files: dict[Path, Object], kind: str) -> dict[str, tuple[Any, Path]]:
    """Of the entries that have one name, the first file's is taken whole."""
    merged: dict[str, tuple[Any, Path]] = {}
    for path, document in files.items():
        try:
            entries = [
                (str(each["name"]), each.get(kind)) for each in document.get(f"{kind}s") or ()
            ]
        except (TypeError, KeyError):
            raise UserError(f"the kubeconfig {path} has a {kind} with no name") from None
        if len(dict(entries)) < len(entries):
            raise UserError(f"the kubeconfig {path} has two {kind}s of one name; rename one")
        for name, fields in entries:
            merged.setdefault(name, (fields or {}, path))
    return merged


AnyEntry = TypeVar("AnyEntry", bound=_Entry)


def _entry(
    model: type[AnyEntry], files: dict[Path, Object], kind: str, name: str
) -> tuple[AnyEntry, Path]:
    if not (found := _merged(files, kind).get(name)):
        raise UserError(f"the kubeconfig has no {kind} {name}, which its context names")
    fields, path = found
    try:
        return model.model_validate(fields, context={"folder": path.parent}), path
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(map(str, (kind, name, *first["loc"])))
        cause = first["msg"].removeprefix("Value error, ")
        raise UserError(f"cannot use the kubeconfig {path}: {place}: {cause}") from None


def _in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and (POD_ACCOUNT / "token").exists()


def _of_pod() -> Kubeconfig:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = Cluster.model_construct(
        server=server, certificate_authority=str(POD_ACCOUNT / "ca.crt")
    )
    user = User.model_construct(token_file=str(POD_ACCOUNT / "token"))
    return Kubeconfig(cluster, user, _pod_namespace())


def _pod_namespace() -> str:
    file = POD_ACCOUNT / "namespace"
    named = file.read_text().strip() if file.exists() else ""
    return os.environ.get("POD_NAMESPACE") or named or "default"
