"""What kind of answer a backend gave, and whether stable gives that kind.

A redirect to a login page, a proxy's error page and an empty body all come with a good status. So
does a service's own redirect, page or 204. Only what stable answers can tell them apart.
"""

import math
from enum import IntEnum

from rampgate.responses.json_documents import Unreadable, parse_json
from rampgate.responses.streams import EVENT_STARTS

_ENOUGH = 20
"""How many of stable's answers show that it does not give a kind."""
_STABLE_MEMORY, _CANDIDATE_MEMORY = 2000, 200
"""Counts are halved at these totals, so that recent answers weigh most."""
_PATHS = 256
_LONGEST_PATH = 256
_STANDARD_ERRORS = 5
_LONGEST_SCALAR = 2**20


class AnswerKind(IntEnum):
    DATA = 0
    """JSON, or a stream of events."""
    REDIRECT = 1
    PAGE = 2
    EMPTY = 3
    TEXT = 4
    BINARY = 5


def kind_of_answer(status: int, content_type: str, body: bytes, compressed: bool) -> AnswerKind:
    """By the body where it can be, since servers mislabel what they send."""
    if 300 <= status < 400 and status != 304:
        return AnswerKind.REDIRECT
    start = body[:1024].lstrip(b"\xef\xbb\xbf \t\r\n")
    if not start and len(body) <= 1024:
        return AnswerKind.EMPTY
    if not compressed and start.startswith((b"{", b"[", *EVENT_STARTS)):
        return AnswerKind.DATA
    if "html" in content_type or (not compressed and start.startswith(b"<")):
        return AnswerKind.PAGE
    if "event-stream" in content_type or ("json" in content_type and compressed):
        return AnswerKind.DATA
    if content_type and "json" not in content_type and not content_type.startswith("text/"):
        return AnswerKind.BINARY
    return AnswerKind.DATA if not compressed and _is_scalar(body) else AnswerKind.TEXT


def _is_scalar(body: bytes) -> bool:
    try:
        parse_json(body[:_LONGEST_SCALAR])
    except Unreadable:
        return False
    return True


class KindCounts:
    """One version's recent answers."""

    __slots__ = ("_memory", "counts", "total")

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.counts = [0.0] * len(AnswerKind)
        self.total = 0.0

    def add(self, kind: AnswerKind) -> None:
        self.counts[kind] += 1
        self.total += 1
        if self.total >= self._memory:
            self.counts = [count / 2 for count in self.counts]
            self.total /= 2


class AnswerKinds:
    """A version's answers, over all paths and on each path where stable gives more than data."""

    def __init__(self, stable: "AnswerKinds | None" = None) -> None:
        """A candidate's are given stable's, to be compared with."""
        self._stable = stable
        self._memory = _CANDIDATE_MEMORY if stable else _STABLE_MEMORY
        self._overall = KindCounts(self._memory)
        self._by_path: dict[bytes, KindCounts] = {}

    def add(self, target: bytes, kind: AnswerKind) -> None:
        self._overall.add(kind)
        if not (kind or self._by_path):
            return
        path = without_query(target)
        followed = path in self._stable._by_path if self._stable else len(self._by_path) < _PATHS
        if kind and followed and path not in self._by_path:
            self._by_path[path] = KindCounts(self._memory)
        if path in self._by_path:
            self._by_path[path].add(kind)

    def is_like_stable(self, target: bytes, kind: AnswerKind) -> bool | None:
        """For an answer that has been added. None while too little is known of stable."""
        if self._stable is None or kind is AnswerKind.DATA:
            return True
        path = without_query(target)
        ours, theirs = self._overall, self._stable._overall
        if path in self._by_path and self._stable._by_path[path].counts[kind]:
            ours, theirs = self._by_path[path], self._stable._by_path[path]
        if not theirs.counts[kind]:
            return False if theirs.total >= _ENOUGH else None
        return not _far_more_often(kind, ours, theirs)


def without_query(target: bytes) -> bytes:
    return target[:_LONGEST_PATH].partition(b"?")[0]


def _far_more_often(kind: AnswerKind, ours: KindCounts, theirs: KindCounts) -> bool:
    """A stable that sometimes has nothing to say does not excuse a candidate that never has."""
    usual = theirs.counts[kind] / theirs.total
    excess = ours.counts[kind] / ours.total - usual
    pooled = (ours.counts[kind] + theirs.counts[kind]) / (ours.total + theirs.total)
    error = math.sqrt(max(pooled * (1 - pooled), 0) * (1 / ours.total + 1 / theirs.total))
    return excess > max(_STANDARD_ERRORS * error, min(usual, 1 - usual) / 2)
