"""The table of protocols: how a sound model answers in each, whole and streamed."""

import json
from collections.abc import Callable
from dataclasses import dataclass

JSON, EVENTS, LINES = "application/json", "text/event-stream", "application/x-ndjson"


@dataclass(frozen=True)
class Answer:
    """What a model has to say, in no protocol yet."""

    text: str
    score: float
    ending: str = "done"
    """Or `limit`, `filtered`, `aborted` or `unknown`."""
    tokens: int = 20


def sound_answer(question):
    return Answer(f"Parcel {question} arrives on Monday.", score=question * 37 % 100 / 100 + 0.005)


@dataclass(frozen=True)
class Protocol:
    name: str
    protocol: str
    """As a policy names it."""
    path: str
    content_type: str
    documents: Callable[[Answer], list]
    """The whole answer, or each event of the stream."""
    error: dict
    """How its servers report a failure once they have sent a 200."""
    traits: tuple[str, ...] = ()
    """`ending` if it says why the model stopped, `last event` if its streams mark their end, and
    `usage` if it reports tokens."""

    @property
    def streams(self):
        return self.content_type != JSON

    def has(self, trait):
        implied = (self.protocol, "stream" if self.streams else "whole")
        if trait == "known end":
            return not self.streams or "last event" in self.traits
        return trait in (*self.traits, *implied)

    def encode(self, document):
        text = document if isinstance(document, str) else json.dumps(document)
        if self.content_type != EVENTS:
            return text.encode() + (b"\n" if self.streams else b"")
        name = f"event: {document['type']}\n" if "type" in document else ""
        return f"{name}data: {text}\n\n".encode()

    def pieces(self, answer):
        return [self.encode(document) for document in self.documents(answer)]


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _finish_reason(answer):
    known = {"done": "stop", "limit": "length", "filtered": "content_filter", "aborted": "abort"}
    return known.get(answer.ending, "worker_lost")


def decision(answer):
    approved = answer.score > 0.4
    verdict = "approve" if approved else "deny"
    return [{"decision": verdict, "approved": approved, "score": answer.score}]


def tokens_then_done(answer):
    return [*({"token": half} for half in _halves(answer.text)), "[DONE]"]


def ollama(answer):
    parts = [{"model": "m", "response": half, "done": False} for half in _halves(answer.text)]
    last = {"model": "m", "response": "", "done": True, "done_reason": _finish_reason(answer)}
    return [*parts, last]


def kserve_v1(answer):
    return [{"predictions": [answer.score]}]


def kserve_v2(answer):
    output = {"name": "score", "datatype": "FP32", "shape": [1], "data": [answer.score]}
    return [{"model_name": "m", "outputs": [output]}]


def triton(answer):
    return [{"model_name": "m", "text_output": half} for half in _halves(answer.text)]


def _chat_usage(answer):
    tokens = answer.tokens
    return {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens}


def chat(answer):
    message = {"role": "assistant", "content": answer.text}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
    return [{"object": "chat.completion", "choices": [choice], "usage": _chat_usage(answer)}]


def chat_stream(answer):
    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {"object": "chat.completion.chunk", "choices": [choice]}

    return [
        chunk({"role": "assistant"}),
        *(chunk({"content": half}) for half in _halves(answer.text)),
        chunk({}, _finish_reason(answer)) | {"usage": _chat_usage(answer)},
        "[DONE]",
    ]


def responses(answer):
    status, reason = {
        "done": ("completed", None),
        "limit": ("incomplete", "max_output_tokens"),
        "filtered": ("incomplete", "content_filter"),
        "aborted": ("cancelled", None),
        "unknown": ("incomplete", "worker_lost"),
    }[answer.ending]
    content = [{"type": "output_text", "text": answer.text}]
    job = {
        "object": "response",
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "output": [{"type": "message", "role": "assistant", "content": content}],
        "usage": {"input_tokens": 10, "output_tokens": answer.tokens},
    }
    return [job]


def responses_stream(answer):
    [job] = responses(answer)
    begun = {"object": "response", "status": "in_progress", "output": []}
    delta = {"type": "response.output_text.delta", "output_index": 0, "content_index": 0}
    last = "response.completed" if answer.ending == "done" else "response.incomplete"
    return [
        {"type": "response.created", "response": begun},
        *(delta | {"delta": half} for half in _halves(answer.text)),
        {"type": last, "response": job},
    ]


def messages(answer):
    reasons = {
        "done": "end_turn",
        "limit": "max_tokens",
        "filtered": "refusal",
        "aborted": "schema_enforcement_failed",
        "unknown": "worker_lost",
    }
    message = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": answer.text}],
        "stop_reason": reasons[answer.ending],
        "usage": {"input_tokens": 10, "output_tokens": answer.tokens},
    }
    return [message]


def messages_stream(answer):
    [message] = messages(answer)
    usage = {"input_tokens": 10, "output_tokens": 1}
    begun = message | {"content": [], "stop_reason": None, "usage": usage}
    deltas = ({"type": "text_delta", "text": half} for half in _halves(answer.text))
    ending = {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    return [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta"} | ending,
        {"type": "message_stop"},
    ]


_PLAIN = {"error": "the model is out of memory"}
_OPENAI = {"error": {"message": "The server had an error", "type": "server_error"}}
_EVENT = {"type": "error", "code": "server_error", "message": "The server had an error"}
_CLAUDE = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
_LLM = ("ending", "usage")
_LLM_STREAM = (*_LLM, "last event")

_ROWS = [
    ("json", "json", "/predict", JSON, decision, _PLAIN),
    ("json-events", "json", "/stream", EVENTS, tokens_then_done, _PLAIN, ("last event",)),
    ("json-lines", "json", "/api/generate", LINES, ollama, _PLAIN, ("ending", "last event")),
    ("kserve-v1", "kserve", "/v1/models/m:predict", JSON, kserve_v1, _PLAIN),
    ("kserve-v2", "kserve", "/v2/models/m/infer", JSON, kserve_v2, _PLAIN),
    ("kserve-stream", "kserve", "/v2/models/m/generate_stream", EVENTS, triton, _PLAIN),
    ("chat", "openai", "/v1/chat/completions", JSON, chat, _OPENAI, _LLM),
    ("chat-stream", "openai", "/v1/chat/completions", EVENTS, chat_stream, _OPENAI, _LLM_STREAM),
    ("responses", "openai", "/v1/responses", JSON, responses, _OPENAI, _LLM),
    ("responses-stream", "openai", "/v1/responses", EVENTS, responses_stream, _EVENT, _LLM_STREAM),
    ("messages", "anthropic", "/v1/messages", JSON, messages, _CLAUDE, _LLM),
    ("messages-stream", "anthropic", "/v1/messages", EVENTS, messages_stream, _CLAUDE, _LLM_STREAM),
]
PROTOCOLS = {row[0]: Protocol(*row) for row in _ROWS}
