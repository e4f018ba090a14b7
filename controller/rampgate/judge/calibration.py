"""How well a judge agrees with people, on verdicts that were drawn at random."""

import math
import random
from functools import lru_cache
from typing import NamedTuple

from rampgate.spec.sources import JudgeSource
from rampgate.spec.status import Agreement

LEAST_KAPPA = 0.4
"""A judge that always says yes agrees often where most answers are good. One whose kappa is
shown to be below this is not calibrated, however often it agrees."""

_Z = 1.959964
_DRAWS = 4000


class ConfusionMatrix(NamedTuple):
    """Counts, by what the judge said and then what the person did."""

    yes_yes: float = 0
    yes_no: float = 0
    no_yes: float = 0
    no_no: float = 0


def agreement(table: ConfusionMatrix, source: JudgeSource) -> Agreement:
    """With 95% intervals."""
    labels = int(sum(table))
    if not labels:
        return Agreement()
    share = (table.yes_yes + table.no_no) / labels
    point, interval = kappa(table), _kappa_interval(table)
    return Agreement(
        labels=labels,
        agreement=share,
        agreement_interval=_wilson(share, labels),
        kappa=point,
        kappa_interval=None
        if point is None
        else (min(interval[0], point), max(interval[1], point)),
        calibrated=labels >= source.min_labels
        and share >= source.min_agreement
        and interval[1] >= LEAST_KAPPA,
    )


def kappa(table: ConfusionMatrix) -> float | None:
    """Cohen's. None if judge and people gave one and the same answer throughout."""
    a, b, c, d = table
    room = (a + b) * (b + d) + (a + c) * (c + d)
    return 2 * (a * d - b * c) / room if room else None


def _wilson(share: float, count: int) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max((middle - half) / scale, 0.0), min((middle + half) / scale, 1.0)


@lru_cache(maxsize=1024)
def _kappa_interval(table: ConfusionMatrix) -> tuple[float, float]:
    """From the Jeffreys posterior of the four cells. The usual standard error is zero when a row
    or both kinds of disagreement are empty, which with few labels is common."""
    chance = random.Random(0)
    draws = sorted(
        kappa(ConfusionMatrix(*(chance.gammavariate(count + 0.5, 1) for count in table))) or 0.0
        for _ in range(_DRAWS)
    )
    return draws[_DRAWS // 40], draws[-_DRAWS // 40]
