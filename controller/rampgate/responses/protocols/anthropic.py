"""Protocol `anthropic`: the Messages API."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rampgate.responses.answer import Answer, Message, ProtocolParser, ToolCall, Usage, error_text
from rampgate.responses.endings import REFUSED, TRUNCATED, ending_of, with_endings
from rampgate.responses.json_documents import embedded, parse_json
from rampgate.responses.streams import AssembledStream, ServerEvent

_CACHE_COUNTS = ("cache_creation_input_tokens", "cache_read_input_tokens")
_BILLED_APART = ("compaction", "advisor_message")
"""The iterations whose tokens the top-level counts leave out."""


def assemble(events: Iterable[ServerEvent], stream: AssembledStream) -> None:
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
    message = stream.document = {"usage": {}}
    for event in events:
        if not event.data.strip() or event.data == b"[DONE]":  # Gateways add these.
            continue
        data = parse_json(event.data)
        kind = "error" if data.get("error") else data.get("type") or event.name.decode()
        if kind == "message_start":
            message |= data["message"]
            # The output is counted at the end. The count here only holds its place.
            message["usage"] = (message["usage"] or {}) | {"output_tokens": None}
        elif kind == "content_block_start":
            blocks[data["index"]] = block = data["content_block"]
            if block.get("text") or block.get("name"):
                stream.saw_token(event)
        elif kind == "content_block_delta":
            for field in ("text", "thinking", "partial_json"):
                if piece := data["delta"].get(field):
                    pieces[data["index"], field].append(piece)
                    stream.saw_token(event)
            if citation := data["delta"].get("citation"):
                block = blocks[data["index"]]
                block["citations"] = block.get("citations") or []
                block["citations"].append(citation)
        else:
            _end(kind, data, stream)
    stream.document["content"] = _content(blocks, pieces)


def _end(kind: str, data: Any, stream: AssembledStream) -> None:
    if kind == "message_delta":
        earlier = stream.document.get("usage") or {}
        counts = data.get("usage") or {}
        # The counts are cumulative. Those of the input may be left null or zero here.
        given = {name: n for name, n in counts.items() if n or (name, n) == ("output_tokens", 0)}
        usage = earlier | given
        stream.document |= data["delta"] | {"usage": usage}
    elif kind == "message_stop":
        stream.finished = True
    elif kind == "error":
        stream.error = error_text(data.get("error"))


def _content(
    blocks: dict[int, dict[str, Any]], pieces: dict[tuple[int, str], list[str]]
) -> list[dict[str, Any]]:
    for (index, field), parts in pieces.items():
        if field == "partial_json":
            blocks[index]["input"] = embedded("".join(parts))
        else:
            blocks[index][field] = blocks[index].get(field, "") + "".join(parts)
    return list(blocks.values())


def interpret(document: Any) -> Answer:
    if document.get("type") == "error" or document.get("error"):
        return Answer(document, error=error_text(document.get("error")))
    blocks = document["content"]
    stop = ending_of(document.get("stop_reason"))
    message = Message(
        "".join(block["text"] for block in blocks if block["type"] == "text"),
        "" if stop in REFUSED else None,
        tuple(
            ToolCall(str(block["name"]), block.get("input"))
            for block in blocks
            if block["type"].endswith("tool_use")
        ),
        stop in TRUNCATED,
    )
    usage = _usage(document.get("usage") or {})
    answer = Answer(document, (message,), usage=usage and usage.beside([message]))
    return with_endings(answer, [stop])


def _usage(counts: Any) -> Usage | None:
    """Unlike OpenAI's, the count of input leaves out what was cached."""
    if Usage.of(counts.get("input_tokens"), counts.get("output_tokens")) is None:
        return None
    iterations = counts.get("iterations") or ()
    parts = [counts, *(part for part in iterations if part.get("type") in _BILLED_APART)]
    return Usage.of(
        sum(part.get(name) or 0 for part in parts for name in ("input_tokens", *_CACHE_COUNTS)),
        sum(part.get("output_tokens") or 0 for part in parts),
    )


def system_prompt(request: dict[str, Any], prompt: str, path: bytes) -> dict[str, Any]:
    """Only the first block is replaced. Later ones often carry sources."""
    blocks = request.get("system")
    if isinstance(blocks, list) and blocks and isinstance(blocks[0], dict):
        return {"system": [blocks[0] | {"text": prompt}, *blocks[1:]]}
    return {"system": prompt}


PARSER = ProtocolParser(
    ("*/messages",),
    assemble,
    interpret,
    "/v1/messages",
    reports_errors=True,
    required_fields={"max_tokens": 1024},
    system_prompt=system_prompt,
)
