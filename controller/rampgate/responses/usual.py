"""What stable's answers usually look like, for whatever a protocol leaves open.

An anomaly, such as an unknown ending or a body that is not JSON, is a failure unless stable
usually gives it too. Each scorer learns that by itself, for each path, in bounded memory.
"""

import re
from collections import Counter
from collections.abc import Collection

from rampgate.responses.parse import ParsedResponse

LEAST_ANSWERS = 20
"""What one in this many of stable's answers shows is usual. With fewer, nothing is unusual yet."""
_MOST_EXCESS = 0.5
"""What stable does now and then is no excuse for a candidate that does it this much more often."""
_LEAST_STREAMS = 10
_END_SHARE = 0.9
_MEMORY = 1000
_MOST_NAMES = 64
_MOST_PATHS = 256
_ID_SEGMENT = re.compile(r"/(?:[^/\d]*\d){3}[^/]*|/\d+(?=/|$)")


class _Shares:
    """The share of recent answers in which each of the commonest names occurred."""

    def __init__(self) -> None:
        self.answers = 0
        self.counts: Counter[str] = Counter()

    def add(self, names: Collection[str]) -> None:
        if self.answers >= _MEMORY:
            self.answers //= 2
            self.counts = Counter({name: n // 2 for name, n in self.counts.items() if n > 1})
        if len(self.counts) > 2 * _MOST_NAMES:
            self.counts = Counter(dict(self.counts.most_common(_MOST_NAMES)))
        self.answers += 1
        if names:
            self.counts.update(set(names))

    def __getitem__(self, name: str) -> float:
        return self.counts[name] / max(self.answers, 1)


class UsualAnswers:
    """What has been seen on one path."""

    def __init__(self) -> None:
        self._stable = _Shares()
        self._candidates = _Shares()
        self._stream_ends = _Shares()

    @property
    def knows_stable(self) -> bool:
        return self._stable.answers >= LEAST_ANSWERS

    def learn(self, parsed: ParsedResponse, from_stable: bool) -> None:
        (self._stable if from_stable else self._candidates).add(parsed.anomalies)
        if from_stable and parsed.marks and parsed.marks.first is not None:
            self._stream_ends.add(parsed.marks.last - parsed.marks.first)

    def is_usual(self, anomaly: str, from_stable: bool) -> bool:
        share = self._stable[anomaly]
        if share < 1 / LEAST_ANSWERS:
            return False
        if from_stable or min(self._stable.answers, self._candidates.answers) < LEAST_ANSWERS:
            return True
        return self._candidates[anomaly] - share <= _MOST_EXCESS

    def reaches_end(self, parsed: ParsedResponse) -> bool | None:
        """Whether a stream closes as stable's do. None where theirs show no end."""
        ends = self._stream_ends
        if parsed.marks is None or ends.answers < _LEAST_STREAMS:
            return None
        usual = {mark for mark in ends.counts if ends[mark] >= _END_SHARE}
        return bool(usual & parsed.marks.last) if usual else None


class UsualAnswersByPath:
    """Paths that differ only in ids are one, and so are all those past the limit."""

    def __init__(self) -> None:
        self._paths: dict[str, UsualAnswers] = {}

    def __getitem__(self, target: str) -> UsualAnswers:
        path = _ID_SEGMENT.sub("/*", target[:256].partition("?")[0])
        if path not in self._paths and len(self._paths) >= _MOST_PATHS:
            path = "*"
        if path not in self._paths:
            self._paths[path] = UsualAnswers()
        return self._paths[path]
