"""The controller's configuration: the judges, notifiers and providers that it may call."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from rampgate.errors import UserError
from rampgate.spec.backend import Prices, Url
from rampgate.spec.base import Choice, FieldError, HeaderName, Model, Name
from rampgate.spec.load import parse
from rampgate.spec.quantities import Duration
from rampgate.spec.yaml_files import read_documents

NamespacePattern = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9*-]+$")]


def _endpoint_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("holds credentials; read them from a file or env instead")
    plain = re.fullmatch("[!-~]+", url) and "#" not in url and parts.port != 0
    if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
        raise ValueError("must be an address like https://host/path")
    return url


EndpointUrl = Annotated[str, Field(max_length=2048), AfterValidator(_endpoint_url)]
"""Kept as it is written, with any query and closing slash."""


def url_below(base: str, path: str) -> str:
    """`path` under a base URL, whose query stays."""
    address, mark, query = base.partition("?")
    return address.rstrip("/") + path + mark + query


class Endpoint(Model):
    namespaces: tuple[NamespacePattern, ...] = Field(("*",), max_length=1000)
    """The namespaces whose rollouts may use it; `*` stands for any text."""

    def serves(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)


class KeySource(Choice):
    """Where an API key is. It is read at each call, so it can be rotated, and is kept nowhere."""

    choices = ("env", "file")

    env: Annotated[str, Field(max_length=256, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    """An environment variable of the controller."""
    file: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    """A file, such as a mounted Secret."""

    def read(self) -> str:
        """Empty if it is missing."""
        try:
            text = Path(self.file).read_text() if self.file else os.environ.get(self.chosen, "")
        except (OSError, UnicodeError):
            return ""
        return text.strip()


class JudgeConfig(Endpoint):
    url: EndpointUrl
    """The base of an OpenAI-compatible API, such as https://api.openai.com/v1."""
    model: str = Field(min_length=1, max_length=256)
    """The model to ask. Another model starts its calibration afresh."""
    key: KeySource | None = None
    """Sent as a bearer token."""
    body: dict[str, Any] = Field(default_factory=dict)
    """A JSON merge patch for each request. It counts as part of the model."""
    concurrency: int = Field(4, ge=1, le=256)
    """The most calls in flight."""
    timeout: Duration = 60.0
    """The longest that one call may take."""
    calls_per_day: int = Field(10_000, ge=1)
    """The most calls in a UTC day, for all rollouts together."""
    spend_per_day: float | None = Field(None, gt=0)
    """The most to spend in a UTC day, in the currency of `prices`."""
    prices: Prices | None = None
    """The judge's token prices."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.spend_per_day and not self.prices:
            raise FieldError(
                "prices", "is needed to count spendPerDay; give input and output prices"
            )
        if not self.timeout:
            raise FieldError("timeout", "must be above zero; write one like 60s")
        return self


LONGEST_TIMEOUT = 30.0
"""Well within the time after which the outbox hands a message to another sender."""


class SlackConfig(Model):
    url: KeySource
    """Where the incoming webhook's URL is. The URL is a secret."""


class PagerDutyConfig(Model):
    routing_key: KeySource
    """Where the Events API v2 integration key is."""
    url: EndpointUrl = "https://events.pagerduty.com/v2/enqueue"
    """Accounts in the EU use events.eu.pagerduty.com."""


class WebhookConfig(Model):
    url: EndpointUrl
    """Where the events are posted."""
    secret: KeySource
    """Where the signing secret is: `whsec_` and base64, or any other text."""


class NotifierConfig(Choice, Endpoint):
    choices = ("slack", "pager_duty", "webhook")

    slack: SlackConfig | None = None
    pager_duty: PagerDutyConfig | None = None
    webhook: WebhookConfig | None = None

    namespaces: tuple[NamespacePattern, ...] = Field((), max_length=1000)
    """There is no default, so that nobody pages another team by oversight."""
    default: bool = False
    """Used by those of them that have no `spec.notify`."""
    send: Literal["all", "alerts"] = "all"
    """Every transition, or only what someone should look at."""
    long_hold: Duration = 6 * 3600.0
    """A hold that lasts this long alerts. 0 turns that off."""
    timeout: Duration = 10.0
    """The longest that one attempt may take."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.namespaces:
            raise FieldError(
                "namespaces",
                'is needed: whose rollouts may use it? Write [team-a], or ["*"] for all. '
                "That of `rampgate run` is default",
            )
        if not 0 < self.timeout <= LONGEST_TIMEOUT:
            raise FieldError("timeout", f"must be above zero and at most {LONGEST_TIMEOUT:g}s")
        if self.pager_duty and self.send == "alerts":
            raise FieldError("send", "PagerDuty pages only for alerts anyway; remove the field")
        return self


class ProviderConfig(Endpoint):
    ca: str | None = Field(None, min_length=1, max_length=4096)
    """A PEM file of the authorities to trust, in place of the usual ones."""
    timeout: Duration = 10.0
    """The longest that one query may take."""
    delay: Duration = 10.0
    """How old a sample must be before it is read, so that all of its time's samples are in."""

    @model_validator(mode="after")
    def _has_timeout(self) -> Self:
        if not self.timeout:
            raise FieldError("timeout", "must be above zero; write one like 10s")
        return self


class PrometheusConfig(ProviderConfig):
    url: EndpointUrl
    """The address before /api/v1, such as http://prometheus.monitoring:9090."""
    token: KeySource | None = None
    """Sent as a bearer token."""
    tenant: str | None = Field(None, max_length=256, pattern=r"^[!-~]+$")
    """The tenant of a Mimir, Cortex or Thanos. `{{namespace}}` stands for the rollout's."""
    tenant_header: HeaderName = "X-Scope-OrgID"
    """The header that names the tenant."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if "/api/v1" in urlsplit(self.url).path:
            raise FieldError("url", "must end before /api/v1; remove that")
        return self


class DatadogConfig(ProviderConfig):
    site: str = Field("datadoghq.com", max_length=64)
    """Where the organisation is, as the Agent's DD_SITE has it."""
    url: EndpointUrl | None = None
    """The address before /api/v1 of a proxy, to call in place of the site's API."""
    api_key: KeySource
    application_key: KeySource
    delay: Duration = 60.0

    @property
    def address(self) -> str:
        return self.url or f"https://api.{self.site}"

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not re.fullmatch(r"([a-z]+[0-9]+\.)?(datadoghq\.(com|eu)|ddog-gov\.com)", self.site):
            raise FieldError("site", "must be one like datadoghq.eu or us5.datadoghq.com")
        if "/api/v1" in urlsplit(self.address).path:
            raise FieldError("url", "must end before /api/v1; remove that")
        return self


class Config(Model):
    judges: dict[Name, JudgeConfig] = Field(default_factory=dict)
    prometheus: dict[Name, PrometheusConfig] = Field(default_factory=dict)
    datadog: dict[Name, DatadogConfig] = Field(default_factory=dict)
    notifiers: dict[Name, NotifierConfig] = Field(default_factory=dict)
    dashboard_url: Url | None = None
    """Where people reach the admin address, for links in notifications."""


def read_config(path: Path | None) -> Config:
    documents = read_documents(path) if path else []
    if len(documents) > 1:
        raise UserError(f"{path}: holds {len(documents)} documents; give one")
    try:
        return parse(Config, documents[0] if documents else {})
    except UserError as error:
        raise UserError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from None
