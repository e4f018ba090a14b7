"""The two resources whole, as a file or the API server gives them."""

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


class ModelRollout(Resource):
    kind: Literal["ModelRollout"]
    spec: DeclaredRollout
