"""Tool calls: a response's, and a chat completion's, whole or streamed, as servers write them."""

from dataclasses import dataclass, field
from typing import Any

from rampgate.responses.answer import ToolCall
from rampgate.responses.json_documents import as_text, embedded

_OTHER_CALLS = ("mcp_approval_request", "program")
"""The items that are calls, though their types do not end in `_call`."""
_ARGUMENT_FIELDS = ("arguments", "input", "actions", "action", "operation", "queries", "code")
"""Where an item has what the model asked for. The others hold ids, states and results."""
_VIDEO_FIELDS = ("file_id", "video_id", "start_seconds", "end_seconds")


def tool_call(name: str, arguments: Any) -> ToolCall:
    return ToolCall(str(name), embedded(arguments) if isinstance(arguments, str) else arguments)


def tool_calls(message: Any) -> tuple[ToolCall, ...]:
    """A legacy `function_call` counts too, unless it repeats one. A call with no name is none."""
    calls = [tool_call(*_function(call)) for call in message.get("tool_calls") or ()]
    if message.get("function_call"):
        legacy = tool_call(*_function({"function": message["function_call"]}))
        if legacy not in calls:
            calls.append(legacy)
    return tuple(call for call in calls if call.name)


def item_calls(items: Any) -> tuple[ToolCall, ...]:
    """The calls among a response's items. A built-in tool's name is its item's type."""
    return tuple(
        tool_call(item.get("name") or item["type"].removesuffix("_call"), _item_arguments(item))
        for item in items
        if item["type"].endswith("_call") or item["type"] in _OTHER_CALLS
    )


def _item_arguments(item: Any) -> Any:
    field = next((name for name in _ARGUMENT_FIELDS if item.get(name) is not None), None)
    if field is None:
        return {name: item[name] for name in _VIDEO_FIELDS if item.get(name) is not None} or None
    if item["type"] == "web_search_call" and isinstance(item[field], dict):
        return {name: value for name, value in item[field].items() if name != "sources"}
    return item[field]


def _function(call: Any) -> tuple[str, Any]:
    function = call.get("function") or call.get("custom") or {}
    return function.get("name") or "", function.get("arguments", function.get("input"))


@dataclass(slots=True)
class _PartialCall:
    id: Any
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.arguments)

    def is_followed_by(self, call_id: Any, name: str, arguments: str) -> bool:
        """Whether a delta with this call's index begins another call."""
        if not (name and self.name):
            return False
        opens = not arguments or arguments.lstrip().startswith("{")
        if call_id and self.id and call_id != self.id:
            return opens or name != self.name
        if name != self.name:
            return any(self.arguments)
        return bool(arguments) and opens and isinstance(embedded(self.text), dict)


class StreamedCalls:
    """OpenAI numbers a stream's calls. Other servers give all one number, or none, or give each
    piece its own, so ids and names count too."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._by_id: dict[Any, _PartialCall] = {}

    def add(self, delta: Any) -> bool:
        """Whether the delta holds any of a call."""
        name, arguments = _function(delta)
        arguments = "" if arguments is None else as_text(arguments)
        call_id, index = delta.get("id"), delta.get("index")
        call = self._continued(call_id, index, name)
        if call_id and name and call == _PartialCall(call_id, name, [arguments]):
            return True  # The whole call, sent again.
        if call is None or call.is_followed_by(call_id, name, arguments):
            call = _PartialCall(call_id)
            self._calls.append(call)
        self._by_index[index] = self._by_id[call_id] = call
        if name != call.name:  # A name may come in pieces, or again with each piece of the rest.
            call.name += name
        call.arguments.append(arguments)
        return bool(name or arguments)

    def _continued(self, call_id: Any, index: Any, name: str) -> _PartialCall | None:
        numbered = self._by_index.get(index)
        known = self._by_id.get(call_id) if call_id else None
        if numbered:
            return numbered if numbered.id == call_id else known or numbered
        if name or not self._calls:
            return None
        return known if call_id else self._calls[-1]

    def whole(self) -> list[dict[str, Any]]:
        return [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.text}}
            for c in self._calls
            if c.name
        ]
