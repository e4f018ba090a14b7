"""Fills the templates, in which whatever a user or a model wrote stays text."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from rampgate.messages import availability, bake_status, numbers, tables
from rampgate.responses.json_documents import embedded
from rampgate.spec.quantities import format_duration, roughly
from rampgate.web.dashboard import stage_views, summary

TEMPLATES = Path(__file__).with_name("templates")
STATIC = Path(__file__).with_name("static")
LONGEST_TEXT = 20_000
"""Characters of one text on a page. The export has all of it."""

_COMMAND = re.compile(r"`(rampgate [a-z -]+)`")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&#~$@]|:(?=//)|(?<=www)\.")
"""What acts within a line. The template begins no line with a user's text."""


def page(request: Request, name: str, code: int = 200, **context: Any) -> HTMLResponse:
    """Links are relative, so that the pages work under any prefix that a proxy gives them."""
    context |= {"root": root_of(request), "signed_in": "signed_in" in request.scope}
    return HTMLResponse(render(name, **context), code)


def root_of(request: Request) -> str:
    return "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"


def render(name: str, **context: Any) -> str:
    return _environment(markdown=name.endswith(".md")).get_template(name).render(context)


@cache
def _environment(markdown: bool) -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=not markdown,
        finalize=_as_markdown if markdown else _as_html,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(numbers=numbers, tables=tables, summary=summary)
    environment.globals.update(bake_status=bake_status, stage_views=stage_views)
    environment.globals.update(availability=availability)
    environment.globals.update(turns=_turns, turn=_turn)
    environment.filters.update(
        utc=_utc,
        ago=_ago,
        roughly=roughly,
        duration=format_duration,
        sentence=_sentence,
        share=lambda share: f"{share:.0%}",
        count="{:,}".format,
        code_block=_code_block,
    )
    return environment


def _as_html(value: object) -> object:
    return tables.visible(value) if type(value) is str else value


def _as_markdown(value: object) -> object:
    if isinstance(value, Markup):
        return value
    line = " ".join(tables.visible(str(value)).split())
    return _MARKDOWN.sub(lambda match: f"\\{match[0]}", line)


def _code_block(text: str) -> Markup:
    """Indented, since no text can close such a block as it could a fenced one."""
    return Markup("\n".join(f"    {line}" for line in tables.visible(text).splitlines()))


def _sentence(text: str | None) -> Markup:
    escaped = str(escape(tables.visible(text or "")))
    return Markup(_COMMAND.sub(r"<code>\1</code>", escaped))


def _utc(time: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(layout)


def _ago(time: float, now: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if now - time >= size:
            return f"{(now - time) // size:.0f} {unit} ago"
    return "just now"


@dataclass(frozen=True, slots=True)
class ChatTurn:
    role: str
    text: str
    code: bool = False

    @property
    def folded(self) -> bool:
        """What is the same in every request would bury what the user asked."""
        return self.role in ("system", "developer", "settings")


def _turns(request: Any) -> list[ChatTurn]:
    """A chat as its turns, and any other request whole."""
    body = embedded(request) if isinstance(request, str) else request
    messages = body.get("messages") if isinstance(body, dict) else None
    if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        return [_turn("request", body)]
    rest = {name: value for name, value in body.items() if name not in ("messages", "model")}
    return ([_turn("settings", rest)] if rest else []) + [_message_turn(m) for m in messages]


def _turn(role: str, value: Any) -> ChatTurn:
    value = embedded(value) if isinstance(value, str) else value
    if isinstance(value, str):
        return ChatTurn(role, _clipped(value))
    compact = json.dumps(value, ensure_ascii=False)
    # A vector with a line for each number would fill the screen.
    short = len(compact) < 80 or len(compact) > LONGEST_TEXT or compact.count(",") > 60
    text = compact if short else json.dumps(value, ensure_ascii=False, indent=2)
    return ChatTurn(role, _clipped(text), code=True)


def _message_turn(message: dict[str, Any]) -> ChatTurn:
    rest = {name: value for name, value in message.items() if name != "role"}
    content = rest["content"] if rest.keys() == {"content"} else rest
    return _turn(str(message.get("role", "message")), content)


def _clipped(text: str) -> str:
    more = len(text) - LONGEST_TEXT
    return f"{text[:LONGEST_TEXT]}… and {more:,} more characters" if more > 0 else text
