"""Protocol `openai`: chat completions, completions, responses and embeddings."""

import base64
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rampgate.responses.answer import Answer, Message, ProtocolParser, Usage, error_text
from rampgate.responses.endings import PENDING, REFUSED, TRUNCATED, ending_of, is_bad, with_endings
from rampgate.responses.json_documents import leaves, parse_json
from rampgate.responses.protocols.openai_tools import StreamedCalls, item_calls, tool_calls
from rampgate.responses.streams import AssembledStream, ServerEvent

_TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")
_THOUGHTS = ("reasoning_text", "summary_text")
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Choice:
    """One choice of a stream, put together from its deltas."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = defaultdict(list)
        self.transcript: list[str] = []
        self.calls = StreamedCalls()
        self.legacy_call = StreamedCalls()
        self.finish_reason: Any = None

    def add(self, choice: Any) -> bool:
        """Whether the delta holds any output. The first often holds only the role."""
        reason = "error" if choice.get("error") else choice.get("finish_reason")
        if reason and ending_of(reason) and not is_bad(ending_of(self.finish_reason)):
            self.finish_reason = reason
        if "delta" not in choice and "message" not in choice:
            self.texts["text"].append(choice.get("text") or "")
            return bool(choice.get("text"))
        delta = choice.get("delta", choice.get("message")) or {}
        written = [field for field in _TEXT_FIELDS if delta.get(field)]
        for field in written:
            self.texts[field].append(_text(delta[field]))
        if audio := delta.get("audio"):
            self.transcript.append(audio.get("transcript") or "")
        called = [self.calls.add(call) for call in delta.get("tool_calls") or ()]
        if legacy := delta.get("function_call"):
            called.append(self.legacy_call.add({"function": legacy}))
        spoken = audio and (audio.get("transcript") or audio.get("data"))
        return bool(written or spoken) or any(called)

    def whole(self, index: int) -> dict[str, Any]:
        texts = {field: "".join(parts) for field, parts in self.texts.items()}
        choice = {"index": index, "finish_reason": self.finish_reason}
        calls, legacy = self.calls.whole(), self.legacy_call.whole()
        if [*texts] == ["text"] and not (calls or legacy):
            return choice | texts
        message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None} | texts
        if self.transcript:
            message["audio"] = {"transcript": "".join(self.transcript)}
        if calls:
            message["tool_calls"] = calls
        if legacy:
            message["function_call"] = legacy[0]["function"]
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
            if (counts := chunk.get("usage")) and (usage is None or any(leaves(counts))):
                usage = counts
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
    if "choices" in document:
        if not document["choices"]:
            return Answer(document, error="it has no choices")
        endings = [_ending(choice) for choice in document["choices"]]
        messages = tuple(map(_message, document["choices"], endings))
    elif document.get("status") in PENDING:
        return Answer(document, pending=True)
    elif "data" in document and "output" not in document:
        return _embeddings(document)
    else:
        endings = [_response_ending(document)]
        messages = (_response(document, endings[0]),)
    usage = _usage(document.get("usage") or {})
    return with_endings(Answer(document, messages, usage=usage and usage.beside(messages)), endings)


def _is_error(document: Any) -> bool:
    return bool(document.get("error")) or "error" in (document.get("type"), document.get("object"))


def _ending(choice: Any) -> str:
    return "error" if choice.get("error") else ending_of(choice.get("finish_reason"))


def _message(choice: Any, ending: str) -> Message:
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    return Message(
        _text(message.get("content") or (message.get("audio") or {}).get("transcript")),
        _text(message.get("refusal")) or ("" if ending in REFUSED else None),
        tool_calls(message),
        ending in TRUNCATED,
    )


def _response_ending(document: Any) -> str:
    """Only the token limit and a content filter leave an incomplete response an answer."""
    reason = ending_of((document.get("incomplete_details") or {}).get("reason"))
    status = ending_of(document.get("status"))
    if status != "incomplete" and is_bad(status):
        return status
    if reason in TRUNCATED or reason in REFUSED:
        return reason
    return f"incomplete: {reason}" if reason else status


def _response(document: Any, ending: str) -> Message:
    """Commentary is what a model says on its way to the answer, and no part of that."""
    messages = [item for item in document["output"] if item["type"] == "message"]
    parts = [part for item in messages for part in item["content"]]
    refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
    text = "".join(_text(item["content"]) for item in messages if item.get("phase") != "commentary")
    filtered = "" if ending in REFUSED else None
    return Message(text, refusal or filtered, item_calls(document["output"]), ending in TRUNCATED)


def _embeddings(document: Any) -> Answer:
    """The official client asks for base64, in which no tolerance could apply."""
    items = sorted(document["data"], key=lambda item: item.get("index", 0))
    packed = [item["embedding"] for item in items]
    vectors = [_floats(vector) if isinstance(vector, str) else vector for vector in packed]
    if not (vectors and all(vectors)):
        return Answer(document, error="it lacks a vector")
    counts = document.get("usage") or {}
    usage = Usage.of(counts.get("prompt_tokens") or counts.get("total_tokens"), 0)
    return Answer(document, (), vectors, usage and usage.beside(()))


def _floats(packed: str) -> list[float]:
    raw = base64.b64decode(packed)
    return list(struct.unpack_from(f"<{len(raw) // 4}f", raw))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = (part for part in content or () if part.get("type") not in _THOUGHTS)
    return "".join(part.get("text") or "" for part in parts)


def _usage(counts: Any) -> Usage | None:
    """OpenAI's count of output includes thinking. Gemini's and xAI's leave it to the total."""
    inputs = counts.get("prompt_tokens", counts.get("input_tokens"))
    usage = Usage.of(inputs, counts.get("completion_tokens", counts.get("output_tokens")) or 0)
    if usage is None:
        return None
    unlisted = _count(counts, "total_tokens") - sum(usage)
    if unlisted > 0:
        cached = sum(_count(counts, f"cache_{use}_input_tokens") for use in ("read", "creation"))
        # Some gateways count the cache apart from the input, as Anthropic does.
        cached = cached if cached <= unlisted else 0
        return Usage(usage.input + cached, usage.output + unlisted - cached)
    details = counts.get("completion_tokens_details") or counts.get("output_tokens_details")
    thinking = _count(details, "reasoning_tokens") or _count(counts, "reasoning_tokens")
    return Usage(usage.input, usage.output + thinking) if thinking > usage.output else usage


def _count(counts: Any, name: str) -> int:
    usage = Usage.of(counts.get(name), 0) if isinstance(counts, dict) else None
    return usage.input if usage else 0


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
