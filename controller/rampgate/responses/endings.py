"""Why a model stopped: a `finish_reason`, a `stop_reason`, a `done_reason` or a job's status."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rampgate.responses.answer import Answer

TRUNCATED = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)
REFUSED = frozenset({"content_filter", "refusal"})
PENDING = ("queued", "in_progress")
_GOOD = TRUNCATED | REFUSED | {
    "", "stop", "tool_calls", "function_call", "completed",  # OpenAI
    "end_turn", "stop_sequence", "tool_use", "pause_turn", "compaction",  # Anthropic
    "eos", "eos_token",  # Together, Text Generation Inference
}  # fmt: skip
_BAD = re.compile(
    "error|fail|abort|cancel|incomplete|interrupt|time_?out|timed_out|deadline|overload|malformed"
    "|insufficient|repetition"
)


def ending_of(value: Any) -> str:
    """In one spelling, and "" where there is none. SGLang gives an object with a `type`."""
    if isinstance(value, dict):
        value = value.get("type")
    name = str(value or "").strip().lower()[:64]
    return "" if name in ("null", "none") else name


def is_bad(ending: str) -> bool:
    return _BAD.search(ending) is not None


def with_endings(answer: Answer, endings: Iterable[str]) -> Answer:
    """An ending that is known to be bad is an error, and one that is not known is an anomaly."""
    unknown = sorted(set(endings) - _GOOD)
    if not unknown:
        return answer
    if bad := next(filter(is_bad, unknown), None):
        return replace(answer, error=f"it ends with {bad!r}")
    found = (f"it ends with {ending!r}" for ending in unknown)
    return replace(answer, anomalies=(*answer.anomalies, *found))
