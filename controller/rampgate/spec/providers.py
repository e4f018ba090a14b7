"""Each provider's metric source, with the syntax of its queries and their placeholders."""

import re
from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import model_validator

from rampgate.spec.backend import Backend
from rampgate.spec.base import FieldError, Name
from rampgate.spec.sources import ProviderSource

_OF_BACKEND = ("name", "service", "port", "workload")
PLACEHOLDERS = ("namespace", "rollout", *_OF_BACKEND, *(f"stable.{each}" for each in _OF_BACKEND))
_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")


def names_for(key: tuple[str, str], backend: Backend, stable: Backend) -> dict[str, str]:
    """What the placeholders stand for in a query about `backend`."""
    namespace, rollout = key
    of_stable = {f"stable.{name}": value for name, value in _names_of(stable)}
    return {"namespace": namespace, "rollout": rollout} | dict(_names_of(backend)) | of_stable


def _names_of(backend: Backend) -> Iterator[tuple[str, str]]:
    yield "name", backend.name
    if backend.service:
        yield from (("service", backend.service.name), ("port", str(backend.service.port)))
    if backend.workload:
        yield "workload", backend.workload.name


def _value(placeholder: str, names: Mapping[str, str]) -> str:
    name = placeholder.strip()
    if name not in PLACEHOLDERS:
        known = ", ".join(("namespace", "rollout", *_OF_BACKEND))
        raise ValueError(f"{{{{{name[:40]}}}}} is no placeholder; choose from {known}")
    if name not in names:
        field = "workload" if name.endswith("workload") else "service"
        raise ValueError(f"{{{{{name}}}}} needs a backend that has a {field}; use {{{{name}}}}")
    return names[name]


# Prometheus

# A string that is never closed matches too, or each quote within it would be scanned from anew.
_STRING = r""""(?:[^"\\\n]|\\.)*+"?+|'(?:[^'\\\n]|\\.)*+'?+|`[^`]*+`?+"""
_COMMENT = re.compile(rf"({_STRING})|#.*")
_QUOTED = re.compile(rf"([=!]~\s*)?({_STRING})")
_MATCHER = re.compile(rf"\s*(\w++|{_STRING})\s*(?:(=~|!~|!=|=)\s*({_STRING})\s*)?(?:,|$)")
_SELECTOR = re.compile(r"([A-Za-z_:][\w:]*)?\s*(?:\{(.*)\})?", re.DOTALL)
_NO_SELECTOR = (
    'must be a plain selector, such as requests_total{service="{{service}}"}. Its series are '
    "added up for you; sum() would hide their resets, and rate() gives no count"
)


class PrometheusSource(ProviderSource):
    endpoint_field = "server"

    server: Name = "default"
    """A Prometheus server named in the controller's configuration."""

    def render(self, query: str, names: Mapping[str, str]) -> str:
        """Each name is escaped for the string or the regular expression that it is in."""
        query = _without_comments(query)
        if stray := _PLACEHOLDER.search(_QUOTED.sub("", query)):
            example = '{job="{{service}}"}'
            raise ValueError(f"{stray[0][:40]} must be inside quotes, as in {example}")

        def filled(quoted: re.Match[str]) -> str:
            is_pattern = bool(quoted[1])
            quote = quoted[2][0]
            return _PLACEHOLDER.sub(
                lambda found: _escaped(_value(found[1], names), is_pattern, quote), quoted[0]
            )

        return _QUOTED.sub(filled, query)

    def check_counter(self, query: str) -> None:
        family_of(query)


def _without_comments(query: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or "", query).strip()


def _escaped(value: str, pattern: bool, quote: str) -> str:
    if pattern:
        value = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value)
    if quote != "`":
        return value.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")
    if quote in value:
        raise ValueError("a name with a backtick cannot go between backticks; use double quotes")
    return value


def family_of(selector: str) -> str:
    """A selector for the same metric, with any value for the labels that this one asks for.
    Raises ValueError if it is no plain selector."""
    name, matchers = _parts_of(selector)
    kept = []
    for label, operator, value in matchers:
        if not operator or label == "__name__":
            kept.append(label + operator + value)
        elif operator in ("=", "=~") and value[1:-1] not in ("", ".*"):
            kept.append(f'{label}!=""')
    if not (name or kept):
        raise ValueError(_NO_SELECTOR)
    return f"{name}{{{','.join(kept)}}}"


def narrowing_labels(events: str, total: str) -> list[str]:
    """The labels by which `events` picks its series out of those of `total`."""
    own = set(_parts_of(events)[1]) - set(_parts_of(total)[1])
    return sorted({label.strip("\"'`") for label, operator, _ in own if operator} - {"__name__"})


def _parts_of(selector: str) -> tuple[str, list[tuple[str, ...]]]:
    """A metric's name, and the label, operator and quoted value of each matcher."""
    found = _SELECTOR.fullmatch(_without_comments(selector))
    inside = (found[2] or "").strip() if found else ""
    matchers: list[tuple[str, ...]] = []
    while inside and (matcher := _MATCHER.match(inside)):
        matchers.append(matcher.groups(default=""))
        inside = inside[matcher.end() :]
    if not found or inside:
        raise ValueError(_NO_SELECTOR)
    return found[1] or "", matchers


# Datadog

_SCOPE = r"(?<!\{)\{(?!\{)(?P<scope>(?:[^{}]|\{\{[^{}]*+\}\})*+)\}"
DATADOG_TERM = re.compile(
    r"(?<![\w.])(?P<aggregator>[a-z][a-z0-9.]*+:)?"
    rf"(?P<metric>(?!by\b)[A-Za-z][A-Za-z0-9_.]*+)\s*+{_SCOPE}"
)
"""One metric with its filter, such as sum:requests{env:prod}."""
_TAG = re.compile(r"(?<![\w./:*-])([^\W\d_][\w./-]*+:)((?:[\w./:*-]|\{\{[^{}]*+\}\})++)")
_NOT_IN_A_TAG = re.compile(r"[^\w./:-]")


class DatadogSource(ProviderSource):
    endpoint_field = "account"

    account: Name = "default"
    """A Datadog account named in the controller's configuration."""

    def render(self, query: str, names: Mapping[str, str]) -> str:
        """A name becomes what Datadog makes of it in a tag, which leaves it no syntax."""

        def as_tag(found: re.Match[str]) -> str:
            return _NOT_IN_A_TAG.sub("_", _value(found[1], names))

        def filled(tag: re.Match[str]) -> str:
            if "{{" not in tag[2]:
                return tag[0]
            value = _PLACEHOLDER.sub(as_tag, tag[2]).lower()
            return tag[1] + re.sub("_+", "_", value).rstrip("_:")

        query = re.sub(_SCOPE, lambda scope: _TAG.sub(filled, scope[0]), " ".join(query.split()))
        if stray := _PLACEHOLDER.search(query):
            example = "{service:{{service}}}"
            raise ValueError(f"{stray[0][:40]} must be in a tag's value, as in {example}")
        return query

    def check_counter(self, query: str) -> None:
        query = query.strip()
        term = DATADOG_TERM.match(query)
        is_sum = term and term["aggregator"] == "sum:" and query[term.end() :] == ".as_count()"
        if not (term and is_sum and is_tag_list(term["scope"])):
            raise ValueError(
                "must be a plain count, such as sum:requests{service:{{service}},code:5*}"
                ".as_count(), with commas between its tags. Any other function, a rollup or a "
                "`by` would not give each event once"
            )
        for tag in term["scope"].split(","):
            if "{{" in tag and ("*" in tag or "!" in tag):
                raise ValueError(f"{tag.strip()[:80]} could match the other arm; remove the * or !")

    @model_validator(mode="after")
    def _one_true_value(self) -> Self:
        query = self.query or ""
        if re.search(r"default_zero\s*\(|\bdefault\s*\(|\.fill\s*\((?!\s*null)", query):
            raise FieldError("query", "fills gaps, so no data would pass; remove that function")
        if query.count(".as_count(") > query.count(".rollup("):
            raise FieldError(
                "query", "counts over no stated time; put .rollup(sum, 60) after each .as_count()"
            )
        return self


def is_tag_list(scope: str) -> bool:
    """Whether a Datadog filter has only tags with commas between them, and no AND, OR or IN."""
    tags = _PLACEHOLDER.sub("x", scope).split(",")
    return all(re.fullmatch(r"!?[\w./:*-]+", tag.strip()) for tag in tags)
