"""Captured requests and answers, laid out for reading."""

import json
from dataclasses import dataclass
from typing import Any

from rampgate.responses.json_documents import embedded

LONGEST_TEXT = 20_000
"""Characters of one text on a page. The export has all of it."""
_CONTEXT = ("system", "developer", "settings")


@dataclass(frozen=True, slots=True)
class ChatTurn:
    role: str
    text: str
    code: bool = False

    @property
    def folded(self) -> bool:
        """What is the same in every request would bury what the user asked."""
        return self.role in _CONTEXT


def turns(request: Any) -> list[ChatTurn]:
    """A chat as its turns, and any other request whole."""
    body = embedded(request) if isinstance(request, str) else request
    messages = body.get("messages") if isinstance(body, dict) else None
    if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        return [turn("request", body)]
    rest = {name: value for name, value in body.items() if name not in ("messages", "model")}
    return ([turn("settings", rest)] if rest else []) + [_message(m) for m in messages]


def turn(role: str, value: Any) -> ChatTurn:
    value = embedded(value) if isinstance(value, str) else value
    if isinstance(value, str):
        return ChatTurn(role, _clipped(value))
    compact = json.dumps(value, ensure_ascii=False)
    # A vector with a line for each number would fill the screen.
    short = len(compact) < 80 or len(compact) > LONGEST_TEXT or compact.count(",") > 60
    text = compact if short else json.dumps(value, ensure_ascii=False, indent=2)
    return ChatTurn(role, _clipped(text), code=True)


def _message(message: dict[str, Any]) -> ChatTurn:
    rest = {name: value for name, value in message.items() if name != "role"}
    return turn(
        str(message.get("role", "message")), rest["content"] if [*rest] == ["content"] else rest
    )


def _clipped(text: str) -> str:
    more = len(text) - LONGEST_TEXT
    return f"{text[:LONGEST_TEXT]}… and {more:,} more characters" if more > 0 else text
