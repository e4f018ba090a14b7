"""What is said of two versions that traffic cannot tell apart."""

from collections.abc import Sequence

from rampgate.messages.numbers import listed
from rampgate.spec.compatibility import TELL_APART
from rampgate.spec.state import Version

_NAMED_PODS = 3


def called_as_control(arm: Version, control: Version) -> str:
    return f"{arm.name} is called exactly as {control.name} is; {TELL_APART}"


def arms_share(arm: Version, control: Version, services: Sequence[str], pods: str) -> str:
    through = f"Service{'s' if len(services) > 1 else ''} {listed(services)}"
    return (
        f"{control.name} and {arm.name} both reach {pods} through the {through}; "
        "give each version a Service whose selector matches only its own pods"
    )


def arms_mixed(number: int, cause: str) -> str:
    return f"Run {number} ended with no verdict, since its arms became one version: {cause}."


def still_serves(rejected: Version) -> str:
    return f"{rejected.name} was rolled back, and its pods still answer users. See the warning."


def rejected_still_selected(serving: Version, service: str, rejected: Version, pods: str) -> str:
    return (
        f"{rejected.name} was rolled back, but the Service {service} still selects {pods}, so it "
        f"goes on serving as {serving.name}; narrow that selector, or remove those pods."
    )


def pods_named(names: Sequence[str], owner: Version) -> str:
    """With no names, the pods have yet to be listed."""
    if not names:
        workload = owner.backend.workload
        return f"the pods of {f'{workload.kind} {workload.name}' if workload else owner.name}"
    shown = list(names[:_NAMED_PODS])
    if more := len(names) - len(shown):
        shown.append(f"{more:,} more")
    return f"the pod{'s' if len(names) > 1 else ''} {listed(shown)}"
