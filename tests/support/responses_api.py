"""A server of the Responses API with a store, which refuses as OpenAI's does."""

import json
import secrets

from tests.support.sockets import STREAM, chunk, response


def not_found(status, message, **fields):
    return response(
        {"error": {"type": "invalid_request_error", "message": message} | fields}, status
    )


class ResponsesApi:
    """A `Server`'s `respond`. Two that are given one `store` are two models of one API."""

    def __init__(self, name, store=None):
        self.name = name
        self.store = {} if store is None else store
        self.forgets = False

    def __call__(self, peer, request):
        method = request.head.method.decode()
        _, _, kind, *rest = request.head.target.decode().partition("?")[0].split("/")
        if rest:
            return self.stored(method, rest[0])
        if kind == "conversations":
            return response(self.keep({"id": f"conv_{secrets.token_hex(8)}", "turns": 0}))
        return self.turn(request.json)

    def stored(self, method, key):
        if key not in self.store:
            return not_found(404, f"Response with id '{key}' not found.")
        return response(self.store.pop(key) if method == "DELETE" else self.store[key])

    def keep(self, thing):
        if not self.forgets:
            self.store[thing["id"]] = thing
        return thing

    def turn(self, asked):
        previous, conversation = asked.get("previous_response_id"), asked.get("conversation")
        if previous and previous not in self.store:
            message = f"Previous response with id '{previous}' not found."
            return not_found(400, message, code="previous_response_not_found")
        if conversation and conversation not in self.store:
            return not_found(404, f"Conversation with id '{conversation}' not found.")
        turns = self.store[previous]["turns"] + 1 if previous else 1
        text = {"type": "output_text", "text": f"Turn {turns}.", "annotations": []}
        answer = {
            "id": f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "model": self.name,
            "status": "completed",
            "output": [{"type": "message", "role": "assistant", "content": [text]}],
            "turns": turns,
        }
        if asked.get("store", True):
            self.keep(answer)
        return stream_of(answer) if asked.get("stream") else response(answer)


def stream_of(answer):
    events = [
        {"type": "response.created", "response": answer | {"status": "in_progress", "output": []}},
        {"type": "response.output_text.delta", "delta": "Turn"},
        {"type": "response.completed", "response": answer},
    ]
    lines = (f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode() for each in events)
    return STREAM + b"".join(map(chunk, lines)) + chunk(b"")
