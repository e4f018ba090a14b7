"""`router.podTemplate` may add to the routers' pod, and gives nobody a new right."""

import re

import pytest

from rampgate.errors import UserError
from rampgate.spec.load import parse
from rampgate.spec.rollout import RouterSpec


def container(**fields):
    return {"spec": {"containers": [{"name": "router"} | fields]}}


@pytest.mark.parametrize(
    ("template", "path"),
    [
        ({"spec": {"serviceAccountName": "admin"}}, "spec.serviceAccountName"),
        ({"spec": {"hostNetwork": True}}, "spec.hostNetwork"),
        ({"spec": {"initContainers": []}}, "spec.initContainers"),
        ({"spec": {"securityContext": {"runAsNonRoot": False}}}, "spec.securityContext.runAsNon"),
        ({"spec": {"volumes": [{"name": "a", "hostPath": {}}]}}, "spec.volumes[0].hostPath"),
        ({"spec": {"volumes": [{"name": "rampgate", "secret": {}}]}}, "spec.volumes[0].name"),
        ({"spec": {"volumes": ["a"]}}, "spec.volumes[0]: needs a name"),
        ({"spec": {"tolerations": None}}, "spec.tolerations: must be a list"),
        (container(name="sidecar"), "spec.containers[0].name"),
        (container(image="other"), "spec.containers[0].image"),
        (container(securityContext={}), "spec.containers[0].securityContext"),
        (container(env=[{"name": "A"}, {"name": "A"}]), "spec.containers[0].env[1].name"),
        (container(volumeMounts=[{"mountPath": "/tmp/a"}]), "spec.containers[0].volumeMounts[0]"),
        ({"metadata": {"labels": {"rampgate.dev/rollout": "other"}}}, "metadata.labels.rampgate"),
        ({"metadata": {"labels": {"app.kubernetes.io/component": "x"}}}, "metadata.labels.app"),
        ({"metadata": {"annotations": {"inject": False}}}, "metadata.annotations.inject"),
        ({"tolerations": []}, "tolerations: cannot be set"),
    ],
)
def test_a_refusal_names_the_field(template, path):
    with pytest.raises(UserError, match=re.escape(f"router.podTemplate.{path}")):
        parse(RouterSpec, {"podTemplate": template}, "router")


def test_its_size_is_bounded():
    with pytest.raises(UserError, match="larger than 64 KiB"):
        parse(RouterSpec, {"podTemplate": {"metadata": {"annotations": {"a": "a" * 70_000}}}}, "")
