"""Which answers on a path need no scorer: those with a value in stable's usual field.

The scorer names that field. Until it has, and where stable has none, it reads every answer.
"""

from collections import Counter
from collections.abc import Callable

from rampgate.responses.usual import MOST_PATHS, path_of
from rampgate.router.answer_kinds import without_query
from rampgate.router.body_tests import field_test

_MOST_TARGETS = 4096


class PlainAnswers:
    """Of one path."""

    __slots__ = ("_field", "_holds_field", "_shows_no_failure", "skipped")

    def __init__(self, shows_no_failure: Callable[[bytes], bool]) -> None:
        self._shows_no_failure = shows_no_failure
        self._field: str | None = None
        self._holds_field: Callable[[bytes], bool] | None = None
        self.skipped: Counter[int] = Counter()
        """By arm, the plain answers since the last that was for the scorer. Without their number
        it would take a version's rare answers for its habits."""

    def expect(self, field: str | None) -> None:
        if field != self._field:
            self._field = field
            self._holds_field = field_test(field) if field else None

    def is_plain(self, body: bytes) -> bool:
        holds_field = self._holds_field
        return holds_field is not None and holds_field(body) and self._shows_no_failure(body)


class PlainAnswersByPath:
    """All paths past the limit are one, as for the scorer."""

    def __init__(self, shows_no_failure: Callable[[bytes], bool]) -> None:
        self._shows_no_failure = shows_no_failure
        self._paths: dict[str, PlainAnswers] = {}
        self._targets: dict[bytes, PlainAnswers] = {}

    def __getitem__(self, target: bytes) -> PlainAnswers:
        return self._targets.get(target) or self._find(without_query(target))

    def _find(self, target: bytes) -> PlainAnswers:
        if target in self._targets:
            return self._targets[target]
        path = path_of(target.decode(errors="replace"))
        if path not in self._paths and len(self._paths) >= MOST_PATHS:
            path = "*"
        if path not in self._paths:
            self._paths[path] = PlainAnswers(self._shows_no_failure)
        if len(self._targets) >= _MOST_TARGETS:
            self._targets.clear()
        self._targets[target] = self._paths[path]
        return self._paths[path]
