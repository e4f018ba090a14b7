"""How a version that was rolled back is known again, after any number of others.

Rejecting a version stores its marks, and a version is rejected if it bears a stored one. The
latest marks are kept as they are. Older ones go into a Bloom filter, which has a fixed size and
never misses one. It may take a new version for a rejected one, and a retry then lets that run.
"""

import base64
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from rampgate.spec.base import digest
from rampgate.spec.state import State, Version

LISTED_MARKS = 3000
RETRIED_MARKS = 300
FILTER_BYTES = 32_768
"""It mistakes one new version in 10,000 once it holds the marks of 4,000 rollbacks."""
_ANY_TEMPLATE = None
_UNKNOWN_TEMPLATE = "unknown"


def is_rejected(state: State, version: Version) -> bool:
    borne = _marks_borne(version)
    if not borne.isdisjoint(state.rejected):
        return True
    if not state.rejected_long_ago:
        return False
    bits = _filter(state)
    unlifted = borne.difference(state.retried or ())
    return any(bits & _bits(mark) == _bits(mark) for mark in unlifted)


def with_rejected(state: State, versions: Sequence[Version], kept: Version) -> State:
    """`kept` is to serve, so it is not rejected for being called in the same way as one of them."""
    spared = _marks_borne(kept)
    marks = [version.identity for version in versions]
    marks += [mark for version in versions for mark in _marks_left(version) if mark not in spared]
    # Routers know an earlier version by its identity alone.
    marks += [v.identity for v in state.earlier if v != kept and _marks_borne(v) & set(marks)]
    listed = tuple(dict.fromkeys((*state.rejected, *marks)))
    retried = tuple(mark for mark in state.retried or () if mark not in marks)
    state = state.replace(rejected=listed[-LISTED_MARKS:], retried=retried or None)
    if not (oldest := listed[:-LISTED_MARKS]):
        return state
    bits = _filter(state)
    for mark in oldest:
        bits |= _bits(mark)
    return state.replace(
        rejected_long_ago=base64.b64encode(bits.to_bytes(FILTER_BYTES)).decode(),
        earlier=tuple(version for version in state.earlier if version.identity not in oldest),
    )


def with_retried(state: State, versions: Iterable[Version]) -> State:
    lifted = sorted({mark for version in versions for mark in _marks_borne(version)})
    if state.rejected_long_ago:
        state = state.replace(retried=(*(state.retried or ()), *lifted)[-RETRIED_MARKS:])
    return state.replace(rejected=tuple(mark for mark in state.rejected if mark not in lifted))


def _marks_left(version: Version) -> list[str]:
    """One that is rolled back before its workload exists is rejected with any template. Any other
    is rejected with its own, and where the template cannot be seen. With no workload, a new name
    is how a team says that the model behind an address has been mended."""
    if not version.backend.workload:
        return []
    if not _has_template(version):
        return [_nameless(version, _ANY_TEMPLATE)]
    templates = filter(None, (version.template, _UNKNOWN_TEMPLATE))
    return [_nameless(version, template) for template in templates]


def _marks_borne(version: Version) -> set[str]:
    template = version.template if _has_template(version) else _UNKNOWN_TEMPLATE
    nameless = (_nameless(version, each) for each in (template, _ANY_TEMPLATE))
    return {version.identity, version.backend.identity(), *nameless}


def _has_template(version: Version) -> bool:
    return version.identity != version.backend.identity()


def _nameless(version: Version, template: str | None) -> str:
    """Under another name, other headers can mean another model, since a header may choose it."""
    backend = version.backend
    headers = {
        name.lower(): text for name, text in backend.headers.items() if isinstance(text, str)
    }
    return digest([backend.replace(name="").identity(template), headers])


def _filter(state: State) -> int:
    return int.from_bytes(base64.b64decode(state.rejected_long_ago or ""))


def _bits(mark: str) -> int:
    hashed = blake2b(mark.encode(), digest_size=40).digest()
    places = {int.from_bytes(hashed[i : i + 4]) % (8 * FILTER_BYTES) for i in range(0, 40, 4)}
    return sum(1 << place for place in places)
