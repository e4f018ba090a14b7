"""Two rankers' lists merged, and one vote a unit. It only screens: the canary still follows."""

from rampgate.decision.stages.base import Review, StageKind
from rampgate.decision.stages.shadow import paired_results
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import TooFewVotes
from rampgate.facts.grounds import Decision, Votes
from rampgate.routing import stage_cohort
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Run
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import log_preference, win_level


class InterleaveKind(StageKind):
    def review(self, run: Run, context: LookContext) -> Review:
        stable, candidate = context.evidence.votes.get(stage_cohort(run.stage), (0, 0))
        level = win_level(run.plan.alpha)
        review = Review(paired_results(context, run.stage))
        if log_preference(stable, candidate) >= level:
            lost = Votes(stable, candidate, "lost")
            review.ending = Decision("stop", Reason.INTERLEAVING_LOST, lost)
        elif log_preference(candidate, stable) >= level:
            review.passed = Votes(stable, candidate, "won")
        elif stable + candidate >= LEAST_UNITS:
            review.passed = Votes(stable, candidate, "undecided")
        else:
            review.blockers.append(TooFewVotes(stable + candidate))
        return review
