"""The CustomResourceDefinitions, generated from the models.

`make manifests` writes them anew.
"""

from typing import Any

import yaml
from pydantic import BaseModel

from rampgate.spec.base import GROUP, VERSION
from rampgate.spec.crd_rules import DURATION, rules_of
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import DeclaredRollout
from rampgate.spec.status import CURRENT_STAGE, Status

Schema = dict[str, Any]
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_KEPT = (
    "type", "description", "enum", "required", "minimum", "maximum", "minLength", "maxLength",
    "minItems", "maxItems", "maxProperties", "pattern",
    "x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string",
)  # fmt: skip
"""Defaults are not kept: the API server would write them into specs, and GitOps would see drift."""
_PERCENTS = {"percent", "sample"}
"""Fields that take `5` and `5%` alike."""
_DURATIONS = {
    "duration", "warmup", "window", "wait", "burnIn", "interval", "deadline", "retention",
    "timeout", "scaleDownAfter", "bake", "progressDeadline",
}  # fmt: skip
_READY = '.status.conditions[?(@.type=="Ready")]'
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}
_WORD = r"[\pL\pM\pN_]"
"""Python's \\w. Go's knows only ASCII."""


class _Structural:
    """Turns pydantic's JSON Schema into the subset that Kubernetes takes. What that subset cannot
    say is let through, and the controller reports it in the rollout's status."""

    def __init__(self, model: type[BaseModel]) -> None:
        self._root = model.model_json_schema()

    def schema(self) -> Schema:
        return self._convert(self._root)

    def _convert(self, node: Schema) -> Schema:
        own = {key: node[key] for key in _KEPT if key in node}
        if "$ref" in node:
            return self._convert(self._root["$defs"][node["$ref"].rpartition("/")[2]]) | own
        if forms := node.get("anyOf") or node.get("oneOf"):
            forms = [form for form in forms if form.get("type") != "null"]
            return (self._convert(forms[0]) if len(forms) == 1 else _ANYTHING) | own
        if "pattern" in own:
            own["pattern"] = own["pattern"].replace(r"[\w", _WORD[:-1]).replace(r"\w", _WORD)
        if "exclusiveMinimum" in node:
            own |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
        if "exclusiveMaximum" in node:
            own |= {"maximum": node["exclusiveMaximum"], "exclusiveMaximum": True}
        if node.get("type") == "array":
            return own | {"items": self._convert(node["items"])}
        if node.get("type") == "object":
            return own | self._fields(node)
        return own if "type" in own or "x-kubernetes-int-or-string" in own else own | _ANYTHING

    def _fields(self, node: Schema) -> Schema:
        if "properties" not in node:
            if values := list(node.get("patternProperties", {}).values()):
                return {"additionalProperties": self._convert(values[0])}
            return dict(_ANYTHING)
        fields = {name: self._field(name, field) for name, field in node["properties"].items()}
        rules = rules_of(node["title"])
        return {"properties": fields} | ({"x-kubernetes-validations": rules} if rules else {})

    def _field(self, name: str, node: Schema) -> Schema:
        if name == "state":  # It is the controller's own, and no interface.
            return {"type": "object", "description": node["description"]} | _ANYTHING
        field = self._convert(node)
        if name in _PERCENTS and "maximum" in field:
            del field["type"]
            return field | _ANYTHING | {"maximum": node.get("le", field["maximum"])}
        if name in _DURATIONS and field.get("type") == "string":
            del field["type"]
            return field | DURATION
        if field.get("type") == "string" and "enum" in field:
            field["maxLength"] = max(map(len, field["enum"]))  # CEL's cost estimate needs it.
        return field


def _status_schema() -> Schema:
    schema = _Structural(Status).schema()
    fields = schema["properties"]
    fields["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    about = "The stage of the run under way, such as `canary 5%`. Absent between runs."
    fields[CURRENT_STAGE] = {"type": "string", "description": about}
    schema["description"] = "What serves, where the run stands, and why."
    # kstatus takes a resource that has no status for a healthy one.
    fields["observedGeneration"]["default"] = -1
    return schema | {"default": {"observedGeneration": -1}}


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Schema:
    return {"name": name, "jsonPath": path, "type": kind} | ({"priority": 1} if wide else {})


def _definition(
    names: Schema,
    description: str,
    fields: Schema,
    columns: list[Schema],
    scope: str = "Namespaced",
) -> Schema:
    schema = {"type": "object", "description": description, "required": ["spec"]}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "subresources": {"status": {}, "scale": _SCALE} if "status" in fields else {},
        "schema": {"openAPIV3Schema": schema | {"properties": fields}},
    }
    # Were `helm uninstall` to delete a definition, every rollout or policy would go with it.
    kept = {"annotations": {"helm.sh/resource-policy": "keep"}}
    # `kubectl get rampgate` fails as a whole for whoever may not list one kind in the category.
    categories = {"categories": ["rampgate"]} if scope == "Namespaced" else {}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{GROUP}"} | kept,
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": names | {"singular": names["kind"].lower()} | categories,
            "versions": [version],
        },
    }


def definitions() -> list[Schema]:
    rollouts = _definition(
        {"kind": "ModelRollout", "plural": "modelrollouts", "shortNames": ["mr", "mro"]},
        "One served model: its stable version, and the candidate that may replace it.",
        {"spec": _Structural(DeclaredRollout).schema(), "status": _status_schema()},
        [
            _column("Ready", f"{_READY}.status"),
            _column("Phase", ".status.phase"),
            _column("Serving", ".status.serving"),
            _column("Candidate", ".status.state.run.candidate.backend.name"),
            _column("Stage", f".status.{CURRENT_STAGE}"),
            _column("Reason", f"{_READY}.reason"),
            _column("Run", ".status.run", "integer", wide=True),
            _column("Message", f"{_READY}.message", wide=True),
        ],
    )
    plan = {"description": "The stages of a run, and the metrics by which it is judged."}
    policy_fields = {"spec": _Structural(PolicySpec).schema() | plan}
    policy_columns = [
        _column("Primary", ".spec.primary.name"),
        _column("Protocol", ".spec.protocol"),
        _column("Hypothesis", ".spec.hypothesis", wide=True),
    ]
    policies = _definition(
        {"kind": "RolloutPolicy", "plural": "rolloutpolicies", "shortNames": ["rpol"]},
        "The reusable plan by which a candidate is promoted, held or rolled back.",
        policy_fields,
        policy_columns,
    )
    cluster_policies = _definition(
        {
            "kind": "ClusterRolloutPolicy",
            "plural": "clusterrolloutpolicies",
            "shortNames": ["crpol"],
        },
        "A RolloutPolicy for all namespaces. A rollout names it in `clusterPolicy`.",
        policy_fields,
        policy_columns,
        scope="Cluster",
    )
    return [rollouts, policies, cluster_policies]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def render() -> str:
    text = yaml.dump_all(definitions(), Dumper=_Dumper, sort_keys=False, width=100)
    return f"# Generated by `make manifests`. Change the models, not this file.\n{text}"
