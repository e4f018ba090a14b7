"""What stable's answers usually look like, for whatever a protocol leaves open.

An anomaly, such as an unknown ending or a body that is not JSON, is a failure unless stable
usually gives it too. An answer that is blank, or has none of stable's usual fields, is a failure
unless stable has given the like, however rarely, and about as often. Each scorer learns that by
itself, for each path, in bounded memory.
"""

import math
import re
from collections.abc import Collection
from heapq import nlargest

from rampgate.responses.answer import Answer
from rampgate.responses.parse import ParsedResponse

LEAST_ANSWERS = 20
"""What one in this many of stable's answers shows is usual. With fewer, nothing is unusual yet."""
MOST_PATHS = 256
_MOST_EXCESS = 0.5
"""What stable does now and then is no excuse for a candidate that does it this much more often."""
_MOST_TIMES = 4
"""Nor is a rare shape of stable's, for one that gives it this many times as often."""
_STANDARD_ERRORS = 3.5
_LEAST_STREAMS = 10
_MOST = 0.5
_NEARLY_ALL = 0.9
_MEMORY = 1000
_FORGOTTEN = 0.1
_MOST_NAMES = 64
_MOST_FIXED_FIELDS = 16
_MOST_CANDIDATES = 8
_ID_SEGMENT = re.compile(r"/(?:[^/\d]*\d){3}[^/]*|/\d+(?=/|$)")
_BLANK = "it is blank"


class _Shares:
    """The share of recent answers in which each of the commonest names occurred."""

    def __init__(self) -> None:
        self.answers = 0.0
        self.counts: dict[str, float] = {}

    def add(self, names: Collection[str], times: int = 1) -> None:
        if self.answers >= _MEMORY:
            self.halve()
        if len(self.counts) > 2 * _MOST_NAMES:
            self.counts = dict(nlargest(_MOST_NAMES, self.counts.items(), key=lambda item: item[1]))
        self.answers += times
        for name in dict.fromkeys(names):
            self.counts[name] = self.counts.get(name, 0) + times

    def halve(self) -> None:
        self.answers /= 2
        self.counts = {name: n / 2 for name, n in self.counts.items() if n > 2 * _FORGOTTEN}

    def __getitem__(self, name: str) -> float:
        return self.counts.get(name, 0) / max(self.answers, 1)


class _Version:
    """One version's recent answers."""

    def __init__(self) -> None:
        self.anomalies = _Shares()
        self.fields = _Shares()

    def add(self, anomalies: Collection[str], fields: Collection[str], times: int = 1) -> None:
        self.anomalies.add(anomalies, times)
        self.fields.add(fields, times)


class UsualAnswers:
    """What has been seen on one path. A `candidate` is a backend's name, or None for stable."""

    def __init__(self, run: str = "") -> None:
        self.run = run
        self.usual_field: str | None = None
        """Stable's commonest field, if most of its answers hold it."""
        self._stable = _Version()
        self._candidates: dict[str, _Version] = {}
        self._beside_usual_field = _Shares()
        self._outlines = _Shares()
        self._stream_ends = _Shares()

    @property
    def knows_stable(self) -> bool:
        return self._stable.fields.answers >= LEAST_ANSWERS

    def _version(self, candidate: str | None) -> _Version:
        if candidate is None:
            return self._stable
        if candidate not in self._candidates:
            if len(self._candidates) >= _MOST_CANDIDATES:
                del self._candidates[next(iter(self._candidates))]
            self._candidates[candidate] = _Version()
        return self._candidates[candidate]

    def learn_skipped(self, count: int, candidate: str | None) -> None:
        """Count answers that a router passed unread, since they held the usual field."""
        if count and self.usual_field:
            self._add(candidate, (), (self.usual_field,), min(count, _MEMORY // 2))

    def learn(self, parsed: ParsedResponse, candidate: str | None) -> None:
        answer = parsed.answer
        shape = answer.shape if answer else None
        blank = (_BLANK,) if answer and answer.is_blank else ()
        self._add(candidate, parsed.anomalies + blank, shape.fields if shape else ())
        if candidate is not None:
            return
        if parsed.marks and parsed.marks.first is not None:
            self._stream_ends.add(parsed.marks.last - parsed.marks.first)
        fields = self._stable.fields
        commonest = max(fields.counts, key=fields.counts.__getitem__, default="")
        self.usual_field = commonest if fields[commonest] >= _MOST else None
        if shape and shape.fields:
            self._outlines.add([shape.outline])
            if self.usual_field in shape.fields:
                self._beside_usual_field.add(shape.fields)

    def _add(
        self, candidate: str | None, anomalies: Collection[str], fields: Collection[str], n: int = 1
    ) -> None:
        # A candidate with little traffic must not remember a spell that stable has forgotten.
        if candidate is None and self._stable.fields.answers >= _MEMORY:
            for version in self._candidates.values():
                if version.fields.answers >= 2 * LEAST_ANSWERS:
                    version.anomalies.halve()
                    version.fields.halve()
        self._version(candidate).add(anomalies, fields, n)

    def is_usual(self, anomaly: str, candidate: str | None) -> bool:
        stable, own = self._stable.anomalies, self._version(candidate).anomalies
        if stable[anomaly] < 1 / LEAST_ANSWERS:
            return False
        if min(stable.answers, own.answers) < LEAST_ANSWERS:
            return True
        return own[anomaly] - stable[anomaly] <= _MOST_EXCESS

    def shape_problem(self, answer: Answer, candidate: str | None) -> str | None:
        """Ask before the answer is learnt. Otherwise each of stable's rare answers would excuse
        itself, and only a candidate would be charged for one."""
        stable, own, shape = self._stable, self._version(candidate), answer.shape
        if answer.is_blank:
            return None if _is_as_rare(_BLANK, own.anomalies, stable.anomalies) else _BLANK
        if shape is None or not stable.fields.answers:
            return None
        alike = (
            any(self._beside_usual_field[field] >= 1 / LEAST_ANSWERS for field in shape.fields)
            or any(stable.fields[field] >= _MOST for field in shape.envelope)
            or any(_is_as_rare(field, own.fields, stable.fields) for field in shape.fields)
            or (self._keys_vary() and self._outlines[shape.outline] >= _MOST)
        )
        return None if alike else "it has no value in any usual field"

    def _keys_vary(self) -> bool:
        """As in a map by item id."""
        fields = self._stable.fields
        fixed = self.usual_field is not None and fields[self.usual_field] >= _NEARLY_ALL
        return not fixed and len(fields.counts) > _MOST_FIXED_FIELDS

    def reaches_end(self, parsed: ParsedResponse) -> bool | None:
        """Whether a stream closes as stable's do. None where theirs show no end."""
        ends = self._stream_ends
        if parsed.marks is None or ends.answers < _LEAST_STREAMS:
            return None
        usual = {mark for mark in ends.counts if ends[mark] >= _NEARLY_ALL}
        return bool(usual & parsed.marks.last) if usual else None


def _is_as_rare(name: str, own: _Shares, stable: _Shares) -> bool:
    """Whether stable has shown it, and this version does not plainly show it far more often."""
    ours, theirs = own[name], stable[name]
    if not theirs:
        return False
    if ours <= min(theirs + _MOST_EXCESS, theirs * _MOST_TIMES):
        return True
    # The square root of a count has a standard error of a half, however small the count.
    error = math.sqrt(1 / own.answers + 1 / stable.answers) / 2
    return math.sqrt(ours) - math.sqrt(theirs) <= _STANDARD_ERRORS * error


def path_of(target: str) -> str:
    """Paths that differ only in ids are one."""
    return _ID_SEGMENT.sub("/*", target[:256].partition("?")[0])


class UsualAnswersByPath:
    """All paths past the limit are one."""

    def __init__(self) -> None:
        self._paths: dict[str, UsualAnswers] = {}

    def of(self, target: str, run: str) -> UsualAnswers:
        """Each run learns anew, since its versions may differ from the last one's."""
        path = path_of(target)
        if path not in self._paths and len(self._paths) >= MOST_PATHS:
            path = "*"
        if path not in self._paths or self._paths[path].run != run:
            self._paths[path] = UsualAnswers(run)
        return self._paths[path]
