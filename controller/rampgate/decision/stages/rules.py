"""What a look asks of a kind of stage."""

from collections.abc import Callable
from dataclasses import dataclass

from rampgate.decision.context import LookContext, Review
from rampgate.spec.stages import Stage
from rampgate.spec.state import Run


def fraction(stage: Stage) -> float:
    return (stage.percent or 0) / 100


@dataclass(frozen=True, slots=True)
class Rules:
    review: Callable[[Run, LookContext], Review]
    """What the evidence says. The look adds the duration, commands and the deadline."""
    opening: Callable[[Run], str]
    """What begins, as a sentence without its full stop, given the run that has just entered."""
    place: Callable[[Run], str]
    """Where a run is, as in "Rolled back at 5%"."""
    demand: Callable[[Stage], float] = fraction
    """The share of all traffic that the candidate must be ready for."""
    enter: Callable[[Run], Run] = lambda run: run
    exposes: bool = True
    """Users get the candidate's answers, so every limit must be frozen first."""
