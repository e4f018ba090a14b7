"""Plans that are well formed and still cannot run."""

from rampgate.messages.feasibility import refusal
from rampgate.spec.compatibility import mismatches, plan_for
from rampgate.spec.load import Resources
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import policy_key, policy_title
from rampgate.spec.rollout import RolloutSpec


def refusals(rollout: RolloutSpec, policy: PolicySpec) -> list[str]:
    """Each with the field's path and the fix."""
    plan = plan_for(policy, rollout)
    return [*mismatches(rollout, policy), *_infeasible(rollout.policy_title, plan)]


def problems_in(resources: Resources) -> list[str]:
    found = []
    unused = dict(resources.policies)
    for key, rollout in resources.rollouts.items():
        if policy := resources.policy_of(key):
            unused.pop(policy_key(key.namespace, rollout), None)
            found += [f"ModelRollout {key.name}: {line}" for line in refusals(rollout, policy)]
    for key, policy in unused.items():
        found += _infeasible(policy_title(key), plan_for(policy))
    return found


def _infeasible(title: str, plan: PolicySpec) -> list[str]:
    why = refusal(plan)
    return [f"{title}: {why}"] if why else []
