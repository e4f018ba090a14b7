"""Thompson sampling on normal posteriors."""

from collections.abc import Sequence

import numpy as np

_DRAWS = 2000


def chances_of_best(means: Sequence[float], stderrs: Sequence[float], seed: int) -> list[float]:
    """For each arm, the chance that its true mean is the highest."""
    draws = np.random.default_rng(seed).normal(means, stderrs, (_DRAWS, len(means)))
    best = draws == draws.max(axis=1, keepdims=True)
    chances: list[float] = (best / best.sum(axis=1, keepdims=True)).mean(axis=0).tolist()
    return chances
