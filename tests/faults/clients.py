"""The users. They never retry, and come back through either router."""

import contextlib
import itertools
import random
import socket
import threading
import time
from collections import deque

from tests.faults.models import ACTS, RESPONSES
from tests.faults.observations import Answer, Conversation
from tests.faults.workers import FAILURES, Workers, connect, post
from tests.support import planted_secrets

CLIENTS_A_ROUTER = 2
PAUSE = 0.04
"""Between one client's requests, which bounds the load at 100 a second."""
LARGE_BYTES = 18_000_000
_PATIENCE = 90
_CONVERSATIONS = 60


class Clients(Workers):
    def __init__(self, routers, seed, answers):
        self._answers = answers
        self._users = itertools.count()
        self._random = random.Random(seed)
        self._recent = deque(maxlen=200)
        self._conversations = deque(maxlen=_CONVERSATIONS)
        self._turns = [threading.Lock() for _ in range(len(routers) * CLIENTS_A_ROUTER)]
        steps = map(self._client, itertools.cycle(routers), self._turns)
        super().__init__(steps, PAUSE)

    @contextlib.contextmanager
    def resting(self):
        """With no request in flight."""
        with contextlib.ExitStack() as held:
            for turn in self._turns:
                held.enter_context(turn)
            yield

    def give_up_conversations(self, model):
        """While they are resting."""
        kept = [each for each in self._conversations if each.holder != model]
        self._conversations = deque(kept, _CONVERSATIONS)

    def large_bodies(self, router):
        """The context in which one more client sends them."""

        def step():
            with contextlib.closing(connect(router.port, _PATIENCE)) as connection:
                body = {"text": "word " * (LARGE_BYTES // 5)}
                self._ask(router, connection, self._user(), "/predict", body, large=True)

        return Workers([step], 1)

    def _user(self):
        draw = self._random.random()
        if draw < 0.25:
            return f"regular-{self._random.randrange(40)}"
        if draw < 0.5 and self._recent:
            return self._random.choice(self._recent)
        self._recent.append(user := f"user-{next(self._users)}")
        return user

    def _client(self, router, turn):
        connection = connect(router.port, _PATIENCE)

        def step():
            with turn:
                self._send_any(router, connection)

        return step

    def _send_any(self, router, connection):
        draw = self._random.random()
        if draw < 0.02:
            self._converse(router, connection, None)
        elif draw < 0.14 and len(self._conversations) > len(self._turns):
            self._converse(router, connection, self._conversations.popleft())
        elif draw < 0.18:
            self._ask(router, connection, self._user(), *self._random.choice(ACTS))
        elif draw < 0.22:
            planted = planted_secrets.TARGET, planted_secrets.BODY, planted_secrets.HEADERS
            self._ask(router, connection, self._user(), *planted)
        else:
            self._ask(router, connection, self._user(), "/predict", {})

    def _converse(self, router, connection, conversation):
        """A conversation ends with a turn that fails, or when newer ones crowd it out."""
        began = time.time()
        user = conversation.user if conversation else self._user()
        body = {"input": "Hi"}
        if conversation:
            body["previous_response_id"] = conversation.last_id
        if said := self._ask(router, connection, user, RESPONSES, body, continues=conversation):
            conversation = conversation or Conversation(user, said["model"], began)
            self._conversations.append(conversation._replace(last_id=said["id"]))

    def _ask(self, router, connection, user, path, body, headers=None, **kind):
        answer = Answer(router.name, user, time.time(), 0, None, **kind)
        said = None
        try:
            said = post(connection, path, body, {"x-user-id": user} | (headers or {}))
            answer = answer._replace(model=said["model"], mirrored=said["mirrored"])
        except FAILURES as error:
            answer = answer._replace(failure=repr(error))
        self._answers.append(answer._replace(ended=time.time()))
        return said


@contextlib.contextmanager
def idle_connections(router, count):
    """They come over some seconds, so that no client that is at work is the longest idle."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", router.port), _PATIENCE))
            time.sleep(0.003)
        yield
