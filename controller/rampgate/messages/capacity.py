"""What is said of pods: why they are not ready, and how users follow them."""

from rampgate.messages.numbers import percent, planned_percent
from rampgate.spec.quantities import format_duration
from rampgate.spec.state import Handover, Version

AWAITING_ROOM = "under maxSurge, its pods start only as those of other revisions drain and stop"
AWAITING_AUTOSCALER = "its autoscaler is given two minutes to answer each rise in its load"
SCALED_TO_ZERO = "the rollout has `replicas: 0`"


def ready_pods(ready: int, desired: int) -> str:
    return f"{ready} of its {desired} pods are ready" if desired else "it is scaled to zero"


def not_ready_in_time(candidate: Version, cause: str, deadline: float, control: Version) -> str:
    return (
        f"Stopped: {candidate.name} was not ready within {format_duration(deadline)}: {cause}. "
        f"{control.name} serves; mend the candidate, or run `rampgate retry`."
    )


def handing_over(serving: Version, leaving: Handover) -> str:
    return (
        f"{percent(leaving.share)} of users are still on {leaving.version.name}, "
        f"and move to {serving.name} as its pods become ready"
    )


def first_pods(serving: Version, ready: int, replicas: int) -> str:
    return f"only {ready} of the {replicas} pods of {serving.name} are ready"


def handover_cut_short(serving: Version, left: Version) -> str:
    return (
        f"{serving.name} gained no pod within progressDeadline, and now serves the last users of "
        f"{left.name} with the pods that it has."
    )


def sample_is_limited(planned: float, limit: float) -> str:
    return (
        f"The candidate is called for {planned_percent(limit)} of users, not "
        f"{planned_percent(planned)}, since maxSurge leaves it pods for no more."
    )
