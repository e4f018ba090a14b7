"""Two rankers' lists merged into one by team draft."""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from rampgate.evidence.batch import RawResponse
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, dump_json, find, parse_json, replace
from rampgate.routing import unit_text
from rampgate.spec.stages import InterleaveStage
from rampgate.spec.state import CANDIDATE, CONTROL


class MergedRanking(NamedTuple):
    body: bytes
    """Stable's answer with the merged list in it, not compressed."""
    teams: dict[str, int]


def item_id(value: object) -> str | None:
    """An item's id as an impression holds it: 7, 7.0 and "7" are one item."""
    text = unit_text(value)
    return text.decode() if text else None


def team_draft(
    stable: Sequence[str], candidate: Sequence[str], chance: random.Random
) -> list[tuple[str, int | None]]:
    """A list as long as stable's, with the arm that each item counts for.

    In each round a coin says who picks first. An item counts for nobody if both rankers wanted it
    next, since a click on it prefers neither, or if one ranker had run out.
    """
    queues = {CONTROL: deque(stable), CANDIDATE: deque(candidate)}
    teams: dict[str, int | None] = {}
    turns: list[int] = []
    while len(teams) < len(stable):
        for queue in queues.values():
            while queue and queue[0] in teams:
                queue.popleft()
        wanted = {queue[0] for queue in queues.values() if queue}
        if not wanted:
            break
        if len(wanted) == 1:
            teams[wanted.pop()] = None
            continue
        turns = turns or ([CONTROL, CANDIDATE] if chance.random() < 0.5 else [CANDIDATE, CONTROL])
        arm = turns.pop()
        teams[queues[arm][0]] = arm
    return list(teams.items())


def merge_rankings(
    stage: InterleaveStage, stable: RawResponse, candidate: RawResponse, request: str
) -> MergedRanking | None:
    """None unless both answers hold a list of items with ids. The user then gets stable's."""
    try:
        document, ours = _ranking(stage, stable)
        _, theirs = _ranking(stage, candidate)
        draft = team_draft(list(ours), list(theirs), random.Random(request))
        # An item that both gave looks the same whoever picked it.
        items = [ours[name] if name in ours else theirs[name] for name, _ in draft]
        body = dump_json(replace(stage.json_path, document, lambda _: items)).encode()
    except (Unreadable, RecursionError):
        return None
    return MergedRanking(body, {name: arm for name, arm in draft if arm is not None})


def _ranking(stage: InterleaveStage, raw: RawResponse) -> tuple[Any, dict[str, Any]]:
    if raw.status != 200 or raw.failure or raw.clipped or raw.abandoned:
        raise Unreadable("it did not succeed")
    document = parse_json(inflate(raw.body, raw.content_encoding))
    found = find(stage.json_path, document)
    if len(found) != 1 or not isinstance(found[0], list):
        raise Unreadable(f"it has no list at {stage.json_path}")
    items: dict[str, Any] = {}
    for item in found[0]:
        name = item_id(next(iter(find(stage.item, item)), None))
        if name is None:
            raise Unreadable(f"an item has no id at {stage.item}")
        items.setdefault(name, item)
    return document, items
