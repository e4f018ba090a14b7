"""Plans that are well formed and still cannot run."""

from rampgate.decision.feasibility import refusal
from rampgate.spec.compatibility import mismatches, plan_for
from rampgate.spec.load import Resources
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec


def refusals(rollout: RolloutSpec, policy: PolicySpec) -> list[str]:
    """Each with the field's path and the fix."""
    found = list(mismatches(rollout, policy))
    if hopeless := refusal(plan_for(rollout, policy)):
        found.append(f"RolloutPolicy {rollout.policy}: {hopeless}")
    return found


def problems_in(resources: Resources) -> list[str]:
    found = []
    unused = dict(resources.policies)
    for key, rollout in resources.rollouts.items():
        if policy := resources.policy_of(key):
            unused.pop(key._replace(name=rollout.policy), None)
            found += [f"ModelRollout {key.name}: {line}" for line in refusals(rollout, policy)]
    for key, policy in unused.items():
        if hopeless := refusal(policy.with_implied_guardrail()):
            found.append(f"RolloutPolicy {key.name}: {hopeless}")
    return found
