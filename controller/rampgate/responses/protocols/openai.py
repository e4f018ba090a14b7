"""Protocol `openai`: chat completions, completions, responses and embeddings."""

import base64
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rampgate.responses.answer import Answer, Message, ProtocolParser, ToolCall, Usage, error_text
from rampgate.responses.json_documents import embedded, parse_json
from rampgate.responses.sse import AssembledStream, ServerEvent

_TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Choice:
    """One choice of a stream, put together from its deltas."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = defaultdict(list)
        self.calls: dict[Any, dict[str, Any]] = {}
        self.finish_reason: str | None = None

    def add(self, choice: Any) -> bool:
        """Whether the delta holds any output. The first often holds only the role."""
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if "delta" not in choice:
            self.texts["text"].append(choice.get("text") or "")
            return bool(choice.get("text"))
        delta = choice["delta"] or {}
        written = [field for field in _TEXT_FIELDS if delta.get(field)]
        for field in written:
            self.texts[field].append(_text(delta[field]))
        calls = _calls(delta)
        for call in calls:
            self._add_call(call)
        return bool(written or calls)

    def _add_call(self, delta: Any) -> None:
        key = delta.get("index")
        if key is None:  # Some servers number no call: an id then begins one.
            key = delta.get("id") or next(reversed(self.calls), 0)
        call = self.calls.setdefault(key, {"id": delta.get("id"), "name": "", "arguments": []})
        name, arguments = _function(delta)
        call["name"] = call["name"] or name
        call["arguments"].append(arguments or "")

    def whole(self, index: int) -> dict[str, Any]:
        texts = {field: "".join(parts) for field, parts in self.texts.items()}
        choice = {"index": index, "finish_reason": self.finish_reason}
        if [*texts] == ["text"] and not self.calls:
            return choice | texts
        message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None} | texts
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": "".join(call["arguments"])},
                }
                for call in self.calls.values()
            ]
        return choice | {"message": message}


def assemble(events: Iterable[ServerEvent], stream: AssembledStream) -> None:
    choices: dict[int, _Choice] = defaultdict(_Choice)
    head: dict[str, Any] = {}
    usage = None
    for event in events:
        data = event.data.strip()
        if data in (b"", b"[DONE]"):
            stream.finished |= bool(data)
            continue
        chunk = parse_json(data)
        if event.name == b"error" or _is_error(chunk):
            stream.error = error_text(chunk.get("error") or chunk)
        elif "choices" in chunk or "type" not in chunk:
            head = chunk
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                if choices[choice.get("index") or 0].add(choice):
                    stream.saw_token(event)
        else:
            _add_response_event(chunk, event, stream)
    if stream.document is None:
        whole = [choice.whole(index) for index, choice in sorted(choices.items())]
        stream.document = head | {"choices": whole, "usage": usage}
        stream.finished |= bool(whole) and all(choice["finish_reason"] for choice in whole)


def _add_response_event(data: Any, event: ServerEvent, stream: AssembledStream) -> None:
    """The last event of a Responses stream repeats the whole answer."""
    if data["type"] in _RESPONSE_ENDS:
        stream.document = data["response"]
        stream.finished = True
    elif data["type"].endswith(".delta") and data.get("delta"):
        stream.saw_token(event)


def interpret(document: Any) -> Answer:
    if _is_error(document) or document.get("status") == "failed":
        return Answer(document, error=error_text(document.get("error")))
    if document.get("status") in ("queued", "in_progress") and "choices" not in document:
        return Answer(document, pending=True)
    usage = _usage(document.get("usage") or {})
    if "output" in document and "choices" not in document:
        return Answer(document, (_response(document),), usage=usage)
    if "data" in document and "choices" not in document:
        return Answer(document, (), _embeddings(document["data"]), usage)
    choices = document["choices"]
    if not choices:
        return Answer(document, error="it has no choices")
    if any(choice.get("finish_reason") == "error" for choice in choices):
        return Answer(document, error=error_text(None))
    return Answer(document, tuple(map(_message, choices)), usage=usage)


def _is_error(document: Any) -> bool:
    return bool(document.get("error")) or "error" in (document.get("type"), document.get("object"))


def _message(choice: Any) -> Message:
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    filtered = "" if choice.get("finish_reason") == "content_filter" else None
    return Message(
        _text(message.get("content")),
        _text(message.get("refusal")) or filtered,
        tuple(_tool_call(*_function(call)) for call in _calls(message)),
        choice.get("finish_reason") == "length",
    )


def _response(document: Any) -> Message:
    items = document["output"]
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    reason = (document.get("incomplete_details") or {}).get("reason")
    refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
    calls = tuple(
        _tool_call(
            item.get("name") or item["type"].removesuffix("_call"),
            item.get("arguments", item.get("input")),
        )
        for item in items
        if item["type"].endswith("_call")
    )
    filtered = "" if reason == "content_filter" else None
    return Message(_text(parts), refusal or filtered, calls, reason == "max_output_tokens")


def _embeddings(data: Any) -> list[Any]:
    """The official client asks for base64, in which no tolerance could apply."""
    vectors = [item["embedding"] for item in sorted(data, key=lambda item: item.get("index", 0))]
    return [_floats(vector) if isinstance(vector, str) else vector for vector in vectors]


def _floats(packed: str) -> list[float]:
    raw = base64.b64decode(packed)
    return list(struct.unpack_from(f"<{len(raw) // 4}f", raw))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content or ())


def _calls(message: Any) -> Any:
    if legacy := message.get("function_call"):
        return [{"index": 0, "function": legacy}]
    return message.get("tool_calls") or ()


def _function(call: Any) -> tuple[str, Any]:
    function = call.get("function") or call.get("custom") or {}
    return function.get("name") or "", function.get("arguments", function.get("input"))


def _tool_call(name: str, arguments: Any) -> ToolCall:
    return ToolCall(str(name), embedded(arguments) if isinstance(arguments, str) else arguments)


def _usage(counts: Any) -> Usage | None:
    inputs = counts.get("prompt_tokens", counts.get("input_tokens"))
    return Usage.of(inputs, counts.get("completion_tokens", counts.get("output_tokens")) or 0)


def system_prompt(request: dict[str, Any], prompt: str, path: bytes) -> dict[str, Any]:
    """Only the first system message is replaced. Later ones often carry sources."""
    responses = path.endswith(b"/responses")
    field = "input" if responses else "messages"
    messages = request.get(field)
    if not isinstance(messages, list):
        return {"instructions": prompt} if responses else {}
    opening = messages[0] if messages and isinstance(messages[0], dict) else {}
    if opening.get("role") in ("system", "developer") and not request.get("instructions"):
        return {field: [opening | {"content": prompt}, *messages[1:]]}
    if responses:
        return {"instructions": prompt}
    return {field: [{"role": "system", "content": prompt}, *messages]}


PARSER = ProtocolParser(
    ("*/completions", "*/responses", "*/embeddings"),
    assemble,
    interpret,
    "/v1/chat/completions",
    reports_errors=True,
)
