"""Clients, models and an application, each with its own record of what it saw."""

import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from collections import deque
from typing import NamedTuple

from tests.support.models import ModelServer

CLIENTS_A_ROUTER = 2
PAUSE = 0.04
"""Between one client's requests, which bounds the load at 100 a second."""
BUYERS = {"v1": 0.3, "v2": 0.6}


class Answer(NamedTuple):
    router: str
    user: str
    began: float
    ended: float
    model: str | None
    """As the body says. None if the request failed."""
    mirrored: bool = False
    failure: str = ""


class ModelCall(NamedTuple):
    time: float
    model: str
    user: str
    mirrored: bool


class Workers:
    """Threads that each repeat one step for as long as the `with` block lasts."""

    def __init__(self, steps, pause):
        self._stop = threading.Event()
        self._pause = pause
        self._threads = [threading.Thread(target=self._work, args=(s,), daemon=True) for s in steps]

    def _work(self, step):
        while not self._stop.wait(self._pause):
            step()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()


class Models:
    def __init__(self, stack, application):
        self.calls = []
        self._application = application
        self.awake = threading.Event()
        """Cleared, v2 hangs."""
        self.awake.set()
        self.urls = {
            name: stack.enter_context(ModelServer(lambda r, name=name: self._answer(name, r))).url
            for name in BUYERS
        }
        stack.callback(self.awake.set)

    def _answer(self, model, request):
        headers = request.headers
        call = ModelCall(time.time(), model, headers["x-user-id"], "x-rampgate-shadow" in headers)
        self.calls.append(call)
        if not call.mirrored:
            self._application.saw(call)
        if model == "v2":
            self.awake.wait()
        return {"model": model, "mirrored": call.mirrored}


class Clients(Workers):
    """They never retry. Users come back, through either router."""

    def __init__(self, routers, seed):
        self.answers = []
        self._users = itertools.count()
        self._random = random.Random(seed)
        self._recent = deque(maxlen=200)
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

    def _user(self):
        draw = self._random.random()
        if draw < 0.25:
            return f"regular-{self._random.randrange(40)}"
        if draw < 0.5 and self._recent:
            return self._random.choice(self._recent)
        self._recent.append(user := f"user-{next(self._users)}")
        return user

    def _client(self, router, turn):
        connection = http.client.HTTPConnection("127.0.0.1", router.port, timeout=90)

        def step():
            with turn:
                self.answers.append(self._ask(router, connection, self._user()))

        return step

    def _ask(self, router, connection, user):
        began = time.time()
        try:
            body = _post(connection, "/predict", {}, {"x-user-id": user})
        except (OSError, http.client.HTTPException) as error:
            return Answer(router.name, user, began, time.time(), None, failure=repr(error))
        return Answer(router.name, user, began, time.time(), body["model"], body["mirrored"])


class Application(Workers):
    """A user may buy once a run, on first meeting a model. Each sale is posted until it is
    acknowledged, and now and then once more."""

    def __init__(self, installation, seed):
        self.sales = []
        self.acknowledged = set()
        self.reporting = True
        self._met = {}
        self._waiting = deque()
        self._ids = itertools.count()
        self._random = random.Random(seed)
        self._path = f"/v1/rollouts/{installation.key}/outcomes"
        self._headers = {
            "authorization": f"Bearer {installation.token('rampgate-outcome-reporter')}"
        }
        self._connection = http.client.HTTPConnection(
            "127.0.0.1", installation.admin.port, timeout=7
        )
        super().__init__([self._report], 0.25)

    @property
    def behind(self):
        return len(self._waiting)

    def new_run(self):
        self._met = {}
        self.sales = []

    def saw(self, call):
        first = self._met.setdefault((call.model, call.user), call) is call
        if first and random.Random(call.user).random() < BUYERS[call.model]:
            self.sales.append(call)
            self.note(call.user, call.time, 1)

    def note(self, user, at, value):
        sale = {"unit": user, "event": "sale", "time": at, "value": value, "id": next(self._ids)}
        self._waiting.append(sale)

    def _report(self):
        sales = [self._waiting[n] for n in range(min(self.behind, 2000))]
        if not (sales and self.reporting):
            return
        with contextlib.suppress(OSError, http.client.HTTPException):
            _post(self._connection, self._path, sales, self._headers)
            self.acknowledged.update(sale["id"] for sale in sales)
            for _ in sales if self._random.random() > 0.1 else ():
                self._waiting.popleft()


def _post(connection, path, body, headers):
    try:
        connection.request("POST", path, json.dumps(body).encode(), headers)
        answer = connection.getresponse()
        text = answer.read()
        if answer.status != 200:
            raise http.client.HTTPException(answer.status, text[:200])
        return json.loads(text)
    except BaseException:
        connection.close()
        raise
