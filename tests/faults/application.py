"""The application, which reports outcomes and sends each again until it is acknowledged."""

import contextlib
import itertools
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from tests.faults.workers import FAILURES, Workers, connect, post
from tests.support.processes import eventually

BUYERS = {"v1": 0.3, "v2": 0.6, "v3": 0.3}
_BACKFILL_POSTS = 3
_OUTCOMES_A_POST = 20_000


class Application(Workers):
    """A user may buy once a run, on first meeting a model. Now and then a sale that has been
    acknowledged is posted once more."""

    def __init__(self, installation, seed):
        self.sales = []
        self.acknowledged = {}
        """By id."""
        self.reporting = True
        self._met = {}
        self._waiting = deque()
        self._ids = itertools.count()
        self._random = random.Random(seed)
        self._port = installation.admin.port
        self._path = f"{installation.api}/outcomes"
        self._headers = {
            "authorization": f"Bearer {installation.token('rampgate-outcome-reporter')}"
        }
        self._connection = connect(self._port, 7)
        super().__init__([self._report], 0.25)

    def new_run(self):
        self._met = {}
        self.sales = []

    def saw(self, call):
        first = self._met.setdefault((call.model, call.user), call) is call
        if first and random.Random(call.user).random() < BUYERS[call.model]:
            self.sales.append(call)
            self.note(call.user, call.time, 1)

    def note(self, user, at, value):
        self._waiting.append(_sale(user, at, value, next(self._ids)))

    @contextlib.contextmanager
    def backfill(self, name):
        """Yesterday's sales, in large posts that come at once. It lasts until all are stored.
        Two of one name have the same ids, so the database does not grow without end."""
        yesterday = time.time() - 86_400
        ids = (f"{name}-{n}" for n in range(_BACKFILL_POSTS * _OUTCOMES_A_POST))
        with ThreadPoolExecutor(_BACKFILL_POSTS) as threads:
            posts = threads.map(self._insist, _in_posts([_sale(n, yesterday, 1, n) for n in ids]))
            yield
            list(posts)

    def send_all_again(self):
        """As the docs ask after a restore."""
        for sales in _in_posts(list(self.acknowledged.values())):
            self._insist(sales)

    def _insist(self, sales):
        with contextlib.closing(connect(self._port, 90)) as connection:
            eventually(lambda: self._post(connection, sales), timeout=180, interval=2)

    def _report(self):
        sales = [self._waiting[n] for n in range(min(len(self._waiting), 2000))]
        if not (sales and self.reporting):
            return
        with contextlib.suppress(*FAILURES):
            self._post(self._connection, sales)
            for _ in sales if self._random.random() > 0.1 else ():
                self._waiting.popleft()

    def _post(self, connection, sales):
        answer = post(connection, self._path, sales, self._headers)
        self.acknowledged.update({sale["id"]: sale for sale in sales})
        return answer


def _sale(user, at, value, sale_id):
    return {"unit": user, "event": "sale", "time": at, "value": value, "id": sale_id}


def _in_posts(sales):
    return [sales[at : at + _OUTCOMES_A_POST] for at in range(0, len(sales), _OUTCOMES_A_POST)]
