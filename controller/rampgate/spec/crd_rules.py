"""CEL rules, by which `kubectl apply` itself refuses the common mistakes.

The models remain the authority. A rule here must never refuse what they accept. Fields that take
a number or text, such as `percent` and `margin`, are hidden from a CRD's rules, so the rules about
them are in manifests/chart/templates/admission.yaml.
"""

from pydantic.alias_generators import to_camel

from rampgate.spec.backend import Backend
from rampgate.spec.base import Choice
from rampgate.spec.metrics import PROVIDER_FIELDS, Guardrail, Primary
from rampgate.spec.policy import Unit
from rampgate.spec.rollout import WORKLOAD_REF_FIELDS, TrafficSpec
from rampgate.spec.stages import Stage

Rule = dict[str, str]


def _rule(rule: str, message: str, field: str = "") -> Rule:
    return {"rule": rule, "message": message} | ({"fieldPath": f".{field}"} if field else {})


def _one_of(model: type[Choice]) -> Rule:
    names = [to_camel(name) for name in model.choices]
    count = " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in names)
    hint = " (write {} for one that has no settings)" if model is not Backend else ""
    return _rule(f"{count} == 1", f"needs exactly one of {', '.join(names)}{hint}")


DURATION = {
    "x-kubernetes-int-or-string": True,
    "pattern": r"^ *(0|([0-9.]+ ?(ms|s|m|h|d) ?)+) *$",
    "x-kubernetes-validations": [
        # Before Kubernetes 1.34, `==` on such a field is priced as on a string of megabytes.
        _rule(
            "type(self) in [string] || int(self) == 0",
            "needs a unit, as in 500ms, 90s, 1h30m or 7d",
        )
    ],
}
_COUNTERS = " || ".join(f"has(self.{name}) && !has(self.{name}.query)" for name in PROVIDER_FIELDS)
_NEEDS_DIRECTION = _rule(
    f"has(self.better) || !(has(self.outcome) || has(self.response) || {_COUNTERS})",
    "is needed for this kind of metric; write higher or lower",
    "better",
)
_LLM = "has(self.protocol) && self.protocol in ['openai', 'anthropic']"

_RULES: dict[str, list[Rule]] = {
    "Unit": [_one_of(Unit)],
    "Stage": [_one_of(Stage)],
    "Primary": [_one_of(Primary), _NEEDS_DIRECTION],
    "Guardrail": [_one_of(Guardrail), _NEEDS_DIRECTION],
    "PolicySpec": [
        _rule(
            "self.stages.exists(s, !has(s.approval))",
            "tests nothing; add a shadow or a canary stage",
            "stages",
        ),
        _rule(
            "!has(self.guardrails) || self.guardrails.all(g, "
            "self.guardrails.exists_one(h, h.name == g.name) "
            "&& !(has(self.primary) && self.primary.name == g.name))",
            "two metrics have one name; rename one",
            "guardrails",
        ),
        _rule(
            "!has(self.method) || self.method != 'fixed' || has(self.primary)",
            "fixed is sized by the primary; add one, or use sequential",
            "method",
        ),
        _rule(
            f"{_LLM} || !has(self.guardrails) "
            "|| !self.guardrails.exists(g, has(g.tokens) || has(g.cost))",
            "must be openai or anthropic for a tokens or cost metric",
            "protocol",
        ),
        _rule(
            "self.stages.exists(s, has(s.shadow)) || !has(self.guardrails) "
            "|| !self.guardrails.exists(g, has(g.disagreement) || has(g.drift))",
            "needs a shadow stage, where alone disagreement and drift are measured",
            "stages",
        ),
    ],
    "Backend": [
        _one_of(Backend),
        _rule(
            "!has(self.url) || self.url.matches('^(?i)https?://[^/@?#]+(/[^?#]*)?[?]?#?$')",
            "must be an address like http://host:8000, with no credentials and no query",
            "url",
        ),
    ],
    "RouterSpec": [
        _rule(
            "!has(self.autoscaling) "
            "|| self.autoscaling.maxReplicas >= (has(self.replicas) ? self.replicas : 2)",
            "must be at least replicas",
            "autoscaling.maxReplicas",
        )
    ],
    "TrafficSpec": [
        _one_of(TrafficSpec),
        _rule(
            "!has(self.grpcRoute) || has(self.mode) && self.mode == 'weights'",
            "routers do not speak gRPC; write weights",
            "mode",
        ),
    ],
    "DeclaredRollout": [
        _rule(
            "has(self.policy) != has(self.clusterPolicy)",
            "needs exactly one of policy, clusterPolicy",
        ),
        _rule(
            "has(self.stable) != has(self.workloadRef)", "needs exactly one of stable, workloadRef"
        ),
        _rule(
            "!has(self.workloadRef) || !has(self.candidate)",
            "comes from the template in workloadRef; keep only one",
            "candidate",
        ),
        *(
            _rule(
                f"has(self.workloadRef) || !has(self.{name})",
                "is only for a rollout with workloadRef; remove it",
                name,
            )
            for name in map(to_camel, WORKLOAD_REF_FIELDS)
        ),
        _rule(
            "!has(self.candidate) || !has(self.stable) || self.candidate.name != self.stable.name "
            "|| has(self.candidate.service) == has(self.stable.service) "
            "&& (!has(self.stable.service) "
            "|| self.candidate.service.name == self.stable.service.name)",
            "is also the name of stable, which is another backend; rename one",
            "candidate.name",
        ),
    ],
}


def rules_of(model: str) -> list[Rule]:
    return _RULES.get(model, [])
