"""Which egress proxy a URL is reached through, by the variables that curl and Go read."""

import os
import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
DEFAULT_PORTS = {"http": 80, "https": 443}

_LOCAL_DOMAINS = (".localhost", ".svc", ".cluster.local")
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})")


def proxy_for(url: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """The proxy's URL, which may hold a password. None if the URL is reached directly."""
    parts = urlsplit(url)
    proxy = _variable(f"{parts.scheme.upper()}_PROXY", environment)
    proxy = proxy or _variable("ALL_PROXY", environment)
    host = (parts.hostname or "").rstrip(".")
    if not proxy or _is_local(host, environment):
        return None
    port = parts.port or DEFAULT_PORTS.get(parts.scheme)
    exceptions = _variable("NO_PROXY", environment).lower().replace(",", " ").split()
    if any(_covers(exception, host, port) for exception in exceptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def shareable_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those that are set and hold no credentials, so that anyone may read them."""
    values = {name: _variable(name, environment) for name in VARIABLES}
    return {name: value for name, value in values.items() if value and "@" not in value}


def _variable(name: str, environment: Mapping[str, str]) -> str:
    """Where both spellings are set, the one in lower case counts, as it does for curl."""
    return (environment.get(name.lower()) or environment.get(name, "")).strip()


def _is_local(host: str, environment: Mapping[str, str]) -> bool:
    """Whether it is this machine or one of a cluster's Services, which no proxy can reach."""
    api_server = environment.get("KUBERNETES_SERVICE_HOST")
    if address := _address(host):
        return address.is_loopback or address.is_unspecified or host == api_server
    if f".{host}".endswith(_LOCAL_DOMAINS):
        return True
    return bool(api_server) and ("." not in host or ".svc." in host)


def _covers(exception: str, host: str, port: int | None) -> bool:
    """Whether one entry of NO_PROXY names the host. It may be a domain, an address or a network."""
    if with_port := _WITH_PORT.fullmatch(exception):
        if int(with_port[2]) != port:
            return False
        exception = with_port[1]
    if exception == "*":
        return True
    address = _address(host)
    if address is None:
        return f".{host}".endswith("." + exception.removeprefix("*").strip("."))
    try:
        return address in ip_network(exception.strip("[]"), strict=False)
    except ValueError:
        return False


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
