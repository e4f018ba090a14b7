"""Decisions go first. Threads share one interpreter, and SQLite has one writer, so bulk work is
done in short steps, and between two of them it waits for whatever is urgent."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

LONGEST_WAIT = 0.3
"""Seconds after which bulk work takes a step anyway, since a large fleet always has a look due."""
ITEMS_A_STEP = 4000

Item = TypeVar("Item")


class Priority:
    def __init__(self) -> None:
        self._urgent = 0
        self._change = threading.Condition()

    @property
    def wanted(self) -> bool:
        return self._urgent > 0

    @contextmanager
    def urgent(self) -> Iterator[None]:
        """It never blocks, so a coroutine may hold it too."""
        with self._change:
            self._urgent += 1
        try:
            yield
        finally:
            with self._change:
                self._urgent -= 1
                self._change.notify_all()

    def give_way(self) -> None:
        """Call it outside any transaction that urgent work could be waiting for."""
        with self._change:
            self._change.wait_for(lambda: not self._urgent, LONGEST_WAIT)

    def in_steps(self, items: Iterable[Item]) -> Iterator[Item]:
        """For a loop that takes microseconds an item."""
        for number, item in enumerate(items, 1):
            yield item
            if number % ITEMS_A_STEP == 0:
                self.give_way()
