"""A backend: one version of the model, and how to call it."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from rampgate.spec.base import (
    Choice,
    FieldError,
    HeaderName,
    Model,
    Name,
    ObjectName,
    UrlPath,
    digest,
)
from rampgate.spec.quantities import Duration

CREDENTIAL_HEADER = re.compile(
    r"authorization|cookie|api[-_]?key|secret|password|credential"
    r"|(^|[-_])(auth|token|key|jwt|assertion|signature)$",
    re.IGNORECASE,
)
"""Finds the names of headers, and of query parameters, that carry credentials."""

_FRAMING_HEADERS = {"connection", "content-length", "te", "trailer", "transfer-encoding", "upgrade"}
HeaderText = Annotated[str, Field(max_length=8192, pattern=r"^[^\x00-\x08\x0a-\x1f\x7f]*$")]


def _address(url: str) -> str:
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("holds credentials; read them from a secret or env instead")
    plain = re.fullmatch("[!-~]+", url) and not (parts.query or parts.fragment)
    if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
        raise ValueError("must be an address like http://host:8000, with no query")
    if parts.port == 0:
        raise ValueError("has port 0; give the port that the server listens on")
    return url.rstrip("/")


Url = Annotated[str, Field(max_length=2048), AfterValidator(_address)]


class SecretKey(Model):
    name: ObjectName
    """A Secret in the rollout's namespace."""
    key: str = Field(max_length=253, pattern=r"^\.?[A-Za-z0-9_-][A-Za-z0-9._-]*$")
    """The key within it."""


class ValueSource(Choice):
    choices = ("secret", "env")

    secret: SecretKey | None = None
    """Read the value from a Secret."""
    env: Annotated[str, Field(max_length=256, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    """Read the value from the router's environment."""


class HeaderSource(ValueSource):
    prefix: HeaderText = ""
    """Put before the value, such as `Bearer `."""


def _certificates(text: str) -> str:
    if "PRIVATE KEY-----" in text:
        raise ValueError("holds a private key, which would be copied to status; use secret or env")
    if "-----BEGIN CERTIFICATE-----" not in text:
        raise ValueError("must be PEM text, {env: NAME} or {secret: {name: NAME, key: KEY}}")
    return text


_TEXT_OR_SOURCE = Discriminator(
    lambda value: "<source>" if isinstance(value, dict | Model) else "<text>"
)
HeaderValue = Annotated[
    Annotated[HeaderText, Tag("<text>")] | Annotated[HeaderSource, Tag("<source>")],
    _TEXT_OR_SOURCE,
]
Certificates = Annotated[
    Annotated[str, Field(max_length=16_384), AfterValidator(_certificates), Tag("<text>")]
    | Annotated[ValueSource, Tag("<source>")],
    _TEXT_OR_SOURCE,
]


class Tls(Model):
    ca: Certificates | None = None
    """The authorities to trust in place of the system's: PEM text, or a `secret` or `env`."""
    cert: Certificates | None = None
    """The client certificate that routers present, with its chain, in the same forms."""
    key: ValueSource | None = None
    """That certificate's private key, from a `secret` or `env`."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if self.cert and not self.key:
            raise FieldError("key", "is needed beside cert")
        if self.key and not self.cert:
            raise FieldError("cert", "is needed beside key")
        return self


def _field_name(text: str) -> str:
    name = text.removeprefix("$.")
    if not re.fullmatch(r"[^\s.$*\[\],]+(\.[^\s.*\[\],]+){0,15}", name):
        raise ValueError(f"{text!r} is no field; write one like max_tokens or parameters.top_k")
    return name


FieldName = Annotated[str, Field(max_length=256), AfterValidator(_field_name)]


class Service(Model):
    name: str = Field(max_length=63, pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")
    """A Service in the rollout's namespace."""
    port: int = Field(80, ge=1, le=65535)
    """Its port."""


class Prices(Model):
    input: float = Field(ge=0)
    """The price of a million input tokens."""
    output: float = Field(0, ge=0)
    """The price of a million output tokens."""


class Workload(Model):
    kind: str = Field("Deployment", max_length=63, pattern=r"^[A-Z][A-Za-z0-9]*$")
    """Deployment, StatefulSet, InferenceService, or any kind with a scale subresource."""
    name: ObjectName
    """Its name, in the rollout's namespace."""
    api_version: str | None = Field(None, max_length=253, pattern=r"^[a-z0-9.-]+/v[a-z0-9]+$")
    """Needed for kinds other than those three."""
    replicas: int | None = Field(None, ge=1, le=10_000)
    """The replicas that serve all traffic. If set, a candidate is scaled to its share ahead of
    each stage, and to zero after a rollback."""


class Backend(Choice):
    choices = ("service", "url")

    name: Name
    """What status, messages and the x-rampgate-backend header call this version."""
    service: Service | None = None
    """The Service that serves it."""
    url: Url | None = None
    """Or its http or https address. A path here goes before each request's path."""
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict, max_length=64)
    """Headers that replace the client's: text, or read from a `secret` or `env`."""
    tls: Tls | None = None
    """A private authority and a client certificate. With it a `service` is called over https."""
    path: dict[UrlPath, UrlPath] | UrlPath | None = None
    """A prefix rewrite, `{/from: /to}`. A single path goes before each request's path."""
    body: dict[str, Any] | None = None
    """A JSON merge patch for the request's body, such as another `model`."""
    remove: Annotated[tuple[FieldName, ...], Field(max_length=64)] | None = None
    """Request fields to take out before `body` applies, such as `max_tokens` or `text.format`."""
    system_prompt: str | None = Field(None, max_length=131_072)
    """Replaces the request's system prompt."""
    include_usage: bool = False
    """Ask an OpenAI stream for its token usage, without the client seeing it."""
    timeout: Duration = 300.0
    """The longest wait for the answer's first byte, and between its bytes."""
    prices: Prices | None = None
    """Token prices, for a `cost` metric."""
    workload: Workload | None = None
    """The pods behind it. They get no traffic before they are ready."""
    forward_credentials: bool = False
    """Pass clients' credentials on, though this is neither a Service nor stable's host."""

    @property
    def host(self) -> str | None:
        return urlsplit(self.url).hostname if self.url else None

    @property
    def sources(self) -> list[ValueSource]:
        """Every Secret and variable that a router reads to call it."""
        pems = (self.tls.ca, self.tls.cert, self.tls.key) if self.tls else ()
        return [each for each in (*self.headers.values(), *pems) if isinstance(each, ValueSource)]

    @property
    def patch(self) -> tuple[object, ...]:
        """All that it changes in what a request asks of the model."""
        return self.body or {}, frozenset(self.remove or ()), self.system_prompt

    def address(self, namespace: str) -> str:
        """The URL at which a router reaches it."""
        if self.service:
            scheme = "https" if self.tls else "http"
            return f"{scheme}://{self.service.name}.{namespace}.svc:{self.service.port}"
        return str(self.url)

    def identity(self, template: str | None = None) -> str:
        """What makes it one version rather than another, given its pod template's hash."""
        address = self.service.dump() if self.service else self.url
        parts = [self.name, address, self.path, self.body, self.system_prompt, template]
        # A part that is added for every backend would make new versions of all that are stored.
        return digest([*parts, sorted(set(self.remove))] if self.remove else parts)

    @model_validator(mode="after")
    def _callable(self) -> Self:
        self.check_settings()
        return self

    def check_settings(self) -> None:
        if not self.timeout:
            raise FieldError("timeout", "must be above zero; write one like 30s")
        if self.tls and self.url and urlsplit(self.url).scheme != "https":
            raise FieldError("tls", "needs a url that begins with https://")
        for name, value in self.headers.items():
            if name.lower() in _FRAMING_HEADERS or name.lower().startswith("x-rampgate-"):
                raise FieldError(f"headers.{name}", "is set by the router; remove it")
            if isinstance(value, str) and CREDENTIAL_HEADER.search(name):
                raise FieldError(
                    f"headers.{name}",
                    "a credential written here would be copied to status and the database; "
                    "write {env: NAME} or {secret: {name: NAME, key: KEY}} in its place",
                )
