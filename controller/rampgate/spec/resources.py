"""The resources whole, as a file or the API server gives them."""

from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from rampgate.spec.base import Model, ObjectName
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import DeclaredRollout


class Key(NamedTuple):
    """Names one rollout."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def policy_key(namespace: str, rollout: DeclaredRollout) -> Key:
    """That of the policy which a rollout names. A ClusterRolloutPolicy's has no namespace."""
    return Key("" if rollout.cluster_policy else namespace, rollout.policy_name)


def policy_title(key: Key) -> str:
    """A policy's kind and name, for messages."""
    return f"{'' if key.namespace else 'Cluster'}RolloutPolicy {key.name}"


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: ObjectName
    namespace: ObjectName = "default"


class Resource(Model):
    api_version: Literal["rampgate.dev/v1alpha1"]
    metadata: Metadata
    status: object = Field(None, exclude=True)
    """Present in what `kubectl get -o yaml` prints, and ignored in a file."""

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)


class RolloutPolicy(Resource):
    kind: Literal["RolloutPolicy"]
    spec: PolicySpec


class ClusterRolloutPolicy(Resource):
    kind: Literal["ClusterRolloutPolicy"]
    spec: PolicySpec

    @property
    def key(self) -> Key:
        return Key("", self.metadata.name)


class ModelRollout(Resource):
    kind: Literal["ModelRollout"]
    spec: DeclaredRollout
