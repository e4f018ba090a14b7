"""Which requests take part in a rollout."""

import re

from rampgate.responses.parse import PARSERS
from rampgate.spec.policy import Match, ProtocolName

EMBEDDINGS = "*/embeddings"
"""No part of the default match, since two models' vectors must not meet in one index."""


class RequestMatcher:
    def __init__(self, match: Match, protocol: ProtocolName, embeddings: bool = True) -> None:
        """`embeddings` says whether the protocol's own paths include that one."""
        self._methods = frozenset(method.encode() for method in match.methods)
        own = [path for path in PARSERS[protocol].paths if embeddings or path != EMBEDDINGS]
        paths = match.paths or own
        any_path = "|".join(map(_glob, paths))
        self._path = None if "*" in paths else re.compile(f"(?:{any_path})/?".encode(), re.DOTALL)
        self._model = match.models and re.compile("|".join(map(_glob, match.models)), re.DOTALL)

    def matches(self, method: bytes, target: bytes) -> bool:
        """`target` may have a query. A slash at the end of its path makes no difference."""
        return method in self._methods and (
            self._path is None or self._path.fullmatch(target.partition(b"?")[0]) is not None
        )

    def matches_model(self, model: str | None) -> bool:
        return not self._model or (model is not None and self._model.fullmatch(model) is not None)


def _glob(path: str) -> str:
    """Each inner part takes its first place and keeps it, so no path can make this backtrack."""
    first, *rest = map(re.escape, path.removesuffix("/").split("*"))
    if not rest:
        return first
    return first + "".join(f"(?>.*?{part})" for part in rest[:-1]) + f".*{rest[-1]}"
