"""Three models with separate stores. They repeat any secret that they are sent."""

import secrets
import threading
import time
from collections import deque
from functools import partial

from tests.faults.observations import ModelCall
from tests.support.models import ModelServer, Reply
from tests.support.planted_secrets import ECHOED, NAMED, SECRETS, TARGET, beside

RESPONSES = "/v1/responses"
ACTS = (
    ("/v1/files", {"purpose": "batch"}),
    (RESPONSES, {"input": "Hi", "conversation": "conv_1"}),
    (RESPONSES, {"input": "Hi", "tools": [{"type": "mcp", "server_label": "mail"}]}),
)
"""Requests that write or act."""
_REPEATED = " ".join(map(beside, (*ECHOED, *NAMED, "card", "provider", "jwt")))


class Models:
    def __init__(self, stack, application, calls):
        self.awake = threading.Event()
        """Cleared, v2 hangs."""
        self.awake.set()
        self.dead = set()
        """Those that answer everything with a 500."""
        self.ports = {}
        self._calls = calls
        self._application = application
        self._requests = set()
        self._stores = {"v1": set(), "v2": set(), "v3": set()}
        for name in self._stores:
            server = stack.enter_context(ModelServer(partial(self._answer, name)))
            server.received = deque(maxlen=0)
            self.ports[name] = server.server_port
        stack.callback(self.awake.set)

    def _answer(self, model, request):
        body = request.json
        call = self._record(model, request, body)
        if model == "v2":
            self.awake.wait()
        planted = request.path.startswith(TARGET.partition("?")[0])
        text = _REPEATED if planted else "Hello."
        headers = {"set-cookie": f"visit={SECRETS['setcookie']}"} if planted else {}
        if model in self.dead:
            message = f"{text} I was sent {request.headers['x-team']}"
            return Reply({"error": {"message": message}}, 500, headers=headers)
        answer = {"model": model, "mirrored": call.mirrored, "text": text}
        if request.path == RESPONSES:
            return self._take_turn(self._stores[model], body, answer, call.stores)
        return Reply(answer, headers=headers)

    def _record(self, model, request, body):
        headers = request.headers
        mirrored = "x-rampgate-shadow" in headers
        request_id = headers["x-rampgate-request-id"], mirrored
        call = ModelCall(
            time.time(),
            model,
            headers["x-user-id"],
            mirrored,
            first=request_id not in self._requests,
            acts=any(request.path == path and body.keys() >= act.keys() for path, act in ACTS),
            stores=request.path == RESPONSES and body.get("store", True),
        )
        self._requests.add(request_id)
        self._calls.append(call)
        if call.first and not mirrored:
            self._application.saw(call)
        return call

    def _take_turn(self, store, body, answer, stores):
        previous = body.get("previous_response_id")
        if previous and previous not in store:
            message = f"Previous response with id '{previous}' not found."
            return Reply(
                {"error": {"message": message, "code": "previous_response_not_found"}}, 400
            )
        answer["id"] = f"resp_{secrets.token_hex(8)}"
        if stores:
            store.add(answer["id"])
        return answer
