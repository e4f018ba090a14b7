"""Finding a request's unit id."""

import re
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from rampgate.responses.json_documents import Unreadable, find, parse_json
from rampgate.router.bodies import json_text
from rampgate.router.http1.parse import HttpError, Request, field_pattern
from rampgate.routing import unit_text
from rampgate.spec.policy import Unit

UnitReader = Callable[[Request], bytes | None]
"""Gives None, or nothing, for a request that has no id. Of several ids it gives the first."""


def unit_reader(unit: Unit) -> UnitReader:
    if unit.header:
        return _header(unit.header)
    if unit.cookie:
        return _cookie(unit.cookie)
    if unit.query:
        return _query(unit.query.encode())
    if unit.json_path:
        return _json_path(unit.json_path)
    return lambda request: request.id


def _header(name: str) -> UnitReader:
    search = field_pattern(name).search

    def read(request: Request) -> bytes | None:
        found = search(request.fields)
        return found[1].strip() if found else None

    return read


def _cookie(name: str) -> UnitReader:
    pattern = re.compile(rb"(?:^|;)[ \t]*%b=([^;]*)" % re.escape(name.encode()))

    def read(request: Request) -> bytes | None:
        found = pattern.search(b";".join(field_pattern("cookie").findall(request.fields)))
        return unquote_to_bytes(found[1].strip().strip(b'"')).strip() if found else None

    return read


def _query(name: bytes) -> UnitReader:
    def read(request: Request) -> bytes | None:
        for pair in request.target.partition(b"?")[2].replace(b"+", b" ").split(b"&"):
            key, _, value = pair.partition(b"=")
            if unquote_to_bytes(key) == name:
                return unquote_to_bytes(value).strip()
        return None

    return read


def _json_path(path: str) -> UnitReader:
    def read(request: Request) -> bytes | None:
        try:
            found = find(path, parse_json(json_text(request)))
        except (Unreadable, HttpError):
            return None
        return unit_text(found[0]) if found else None

    return read
