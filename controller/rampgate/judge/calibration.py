"""How well a judge agrees with people, on grades that were drawn at random."""

import math
import random
from functools import lru_cache
from typing import NamedTuple

from rampgate.spec.sources import JudgeSource
from rampgate.spec.status import Agreement

LEAST_KAPPA = 0.4
"""A judge that always says yes agrees often where most answers are good, and has a kappa of 0."""
LEAST_OF_EACH_KIND = 5
"""How many answers people must have passed, and how many they must have failed."""

_Z = 1.959964
_DRAWS = 4000


class ConfusionMatrix(NamedTuple):
    """Counts, by what the judge said and then what the person did."""

    yes_yes: float = 0
    yes_no: float = 0
    no_yes: float = 0
    no_no: float = 0


def agreement(matrix: ConfusionMatrix, source: JudgeSource) -> Agreement:
    """With 95% intervals."""
    labels = int(sum(matrix))
    if not labels:
        return Agreement()
    share = (matrix.yes_yes + matrix.no_no) / labels
    point = kappa(matrix)
    low, high = _kappa_interval(matrix)
    agrees_enough = labels >= source.min_labels and share >= source.min_agreement
    beats_chance = point is not None and point >= LEAST_KAPPA and low > 0
    return Agreement(
        labels=labels,
        agreement=share,
        agreement_interval=_wilson(share, labels),
        kappa=point,
        kappa_interval=None if point is None else (min(low, point), max(high, point)),
        calibrated=agrees_enough and beats_chance and _knows_both_kinds(matrix),
    )


def _knows_both_kinds(matrix: ConfusionMatrix) -> bool:
    """Whether the judge is mostly right on good answers, and on bad ones."""
    kinds = (matrix.yes_yes, matrix.no_yes), (matrix.no_no, matrix.yes_no)
    return all(right + wrong >= LEAST_OF_EACH_KIND and right > wrong for right, wrong in kinds)


def kappa(matrix: ConfusionMatrix) -> float | None:
    """Cohen's. None if judge and people gave one and the same answer throughout."""
    yes_yes, yes_no, no_yes, no_no = matrix
    room = (yes_yes + yes_no) * (yes_no + no_no) + (yes_yes + no_yes) * (no_yes + no_no)
    return 2 * (yes_yes * no_no - yes_no * no_yes) / room if room else None


def _wilson(share: float, count: int) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max((middle - half) / scale, 0.0), min((middle + half) / scale, 1.0)


@lru_cache(maxsize=1024)
def _kappa_interval(matrix: ConfusionMatrix) -> tuple[float, float]:
    """From the Jeffreys posterior of the four cells. The usual standard error is zero when a row
    or both kinds of disagreement are empty, which with few labels is common."""
    chance = random.Random(0)
    draws = sorted(
        kappa(ConfusionMatrix(*(chance.gammavariate(count + 0.5, 1) for count in matrix))) or 0.0
        for _ in range(_DRAWS)
    )
    return draws[_DRAWS // 40], draws[-_DRAWS // 40]
