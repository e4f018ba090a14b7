"""Two rankers' lists merged, and one vote a unit. It only screens: the canary still follows."""

from rampgate.decision.context import Blocker, LookContext, Review, Ruling
from rampgate.decision.stages.rules import Rules
from rampgate.decision.stages.shadow import paired_findings
from rampgate.messages import numbers
from rampgate.routing import stage_cohort
from rampgate.spec.state import Run
from rampgate.stats.evalues import log_preference
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import win_level


def review(run: Run, scene: LookContext) -> Review:
    stable, candidate = scene.evidence.votes.get(stage_cohort(run.stage), (0, 0))
    level, result = win_level(run.plan.alpha), Review(paired_findings(scene, run.stage))

    def tally() -> str:
        who = numbers.units(run.plan, candidate)
        share = numbers.percent(candidate / (stable + candidate))
        return f"{who} preferred its items and {stable:,} stable's ({share} of the votes)"

    if log_preference(stable, candidate) >= level:
        result.ending = Ruling("stop", "InterleavingLost", lambda: f"the candidate lost: {tally()}")
    elif log_preference(candidate, stable) >= level:
        result.passed = lambda: f"it won the interleaving, where {tally()}"
    elif stable + candidate >= LEAST_UNITS:
        result.passed = lambda: f"the interleaving was undecided, as {tally()}"
    else:
        few = f"{stable + candidate} of the {LEAST_UNITS} votes needed are in"
        result.waits.append(Blocker("AwaitingEvidence", lambda: few))
    return result


RULES = Rules(
    review,
    opening=lambda run: f"Interleaving {run.candidate.name}'s lists for {run.current.percent:g}%",
    place=lambda run: "in interleaving",
)
