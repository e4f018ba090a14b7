"""What a model said, whichever protocol it said it in, and what a protocol must provide."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rampgate.responses.json_documents import Unreadable, embedded, find, unwrap
from rampgate.responses.shapes import Shape
from rampgate.responses.streams import AssembledStream, ServerEvent


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    """Parsed, or the model's text where that is not JSON."""


class Usage(NamedTuple):
    input: int
    output: int

    @classmethod
    def of(cls, inputs: Any, outputs: Any) -> "Usage | None":
        """None unless both are plausible counts."""
        if all(type(count) in (int, float) and 0 <= count < 1e12 for count in (inputs, outputs)):
            return cls(int(inputs), int(outputs))
        return None

    def beside(self, messages: Iterable["Message"]) -> "Usage | None":
        """None if it cannot be these messages' usage. Servers that do not count write zeros."""
        counted = self.output or (self.input and all(message.is_empty for message in messages))
        return self if counted else None

    def cost(self, input_price: float, output_price: float) -> float:
        """At prices for a million tokens."""
        return (self.input * input_price + self.output * output_price) / 1e6


@dataclass(frozen=True, slots=True)
class Message:
    """One of an answer's choices."""

    text: str = ""
    refusal: str | None = None
    """Set, perhaps to no text, if the protocol itself marks a refusal."""
    tool_calls: tuple[ToolCall, ...] = ()
    truncated: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.tool_calls)

    @property
    def gist(self) -> Any:
        """What two answers must share to agree. Ids and times are no part of it."""
        said = embedded(self.text.strip())
        if not self.tool_calls and self.refusal is None:
            return said
        calls = sorted(
            self.tool_calls, key=lambda c: (c.name, json.dumps(c.arguments, sort_keys=True))
        )
        return {"text": said, "refused": self.refusal is not None, "calls": [*map(list, calls)]}


@dataclass(frozen=True, slots=True)
class Answer:
    document: Any
    """The whole answer. A stream is put together as the same call would answer unstreamed."""
    messages: tuple[Message, ...] | None = None
    """None where the protocol has no place for text: the document is then the text."""
    prediction: Any = None
    """None where the messages are the prediction."""
    usage: Usage | None = None
    error: str | None = None
    """The answer says that it failed, whatever its status."""
    anomalies: tuple[str, ...] = ()
    """What makes it a failure, unless stable's answers usually show the same."""
    shape: Shape | None = None
    """None where the protocol says what an answer holds."""
    pending: bool = False
    """It stands for a job that has yet to succeed or fail."""

    @property
    def is_blank(self) -> bool:
        """It has no value, or no text, tool call or refusal."""
        if self.shape is not None:
            return not self.shape.fields
        messages = self.messages or ()
        return bool(messages) and all(m.is_empty and m.refusal is None for m in messages)

    def at(self, path: str | None) -> Any:
        """The value at a JSONPath, a list if there are several, or else the prediction. A path
        that finds nothing in the document is tried on a model's structured output, or on a
        list's only member."""
        if path is None:
            if self.prediction is None and self.messages:
                return unwrap([message.gist for message in self.messages])
            found = [self.prediction] if self.prediction is not None else []
        else:
            found = find(path, self.document)
            if not found and self.messages:
                found = find(path, embedded(self.messages[0].text))
            elif not found and isinstance(self.document, list) and len(self.document) == 1:
                found = find(path, self.document[0])
        if not found:
            raise Unreadable(f"it has nothing at {path}" if path else "it holds no prediction")
        return found[0] if len(found) == 1 else found


@dataclass(frozen=True, slots=True)
class ProtocolParser:
    """One protocol. Its functions may raise whatever a document of the wrong shape leads to."""

    paths: tuple[str, ...]
    """Its inference calls."""
    assemble: Callable[[Iterable[ServerEvent], AssembledStream], None]
    interpret: Callable[[Any], Answer]
    usual_path: str = "/"
    """Where preflight cases go."""
    reports_errors: bool = False
    """Whether it defines a success, so that every answer is read and one of another form fails."""
    required_fields: dict[str, Any] = field(default_factory=dict)
    """What a preflight case's request gets, unless it has its own."""
    system_prompt: Callable[[dict[str, Any], str, bytes], dict[str, Any]] | None = None
    """The fields to change, given a request, the prompt and the path. By default, as OpenAI's."""


def error_text(error: Any) -> str:
    """The kind of an error object. Its message may quote the request, so it is left out."""
    kind = error.get("type") or error.get("code") if isinstance(error, dict) else None
    return f"it reports an error ({str(kind)[:64]})" if kind else "it reports an error"
