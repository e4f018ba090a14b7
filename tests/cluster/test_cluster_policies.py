"""ClusterRolloutPolicy: one plan for all namespaces, in a cluster and in files."""

import pytest
import yaml

from rampgate.kube.calls import CLUSTER_POLICIES, POLICIES, ROLLOUTS, ApiRefused
from rampgate.spec.load import parse, read_policy
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from tests.support.processes import rampgate
from tests.support.tenant import LASTING, QUICK


def cluster_policy(name, spec):
    return CLUSTER_POLICIES.new(Key("", name), spec=spec)


def test_a_rollout_waits_for_its_cluster_policy_and_is_not_given_a_namesake(tenant, controller):
    name = tenant.namespace
    tenant.create(POLICIES, name, spec=QUICK)
    backends = {"stable": tenant.backend("v1"), "candidate": tenant.backend("v2")}
    tenant.create(ROLLOUTS, "bot", spec={"clusterPolicy": name} | backends)
    tenant.until(saying=f"spec.clusterPolicy: there is no ClusterRolloutPolicy {name}; apply it")
    tenant.send(CLUSTER_POLICIES.apply(cluster_policy(name, LASTING | {"interval": "1.2.3s"})))
    tenant.until(saying=f"ClusterRolloutPolicy {name}: spec.interval")
    tenant.send(CLUSTER_POLICIES.apply(cluster_policy(name, LASTING)))
    tenant.until(run=1, stages=["canary 50%"])
    tenant.send(CLUSTER_POLICIES.delete(Key("", name)))
    tenant.until(run=1, stages=["canary 50%"], saying="there is no ClusterRolloutPolicy")


def test_it_is_checked_at_the_door_as_a_policy_is(tenant):
    unsafe = cluster_policy("unsafe", QUICK | {"stages": [{"canary": {"percent": 100}}]})
    with pytest.raises(ApiRefused, match="at or below 50"):
        tenant.send(CLUSTER_POLICIES.create(unsafe))


def test_commands_read_it_from_a_file_for_a_rollout_of_any_namespace(tmp_path):
    spec = {"stable": {"name": "v1", "url": "http://v1"}}
    file = tmp_path / "all.yaml"
    documents = [
        cluster_policy("safe", QUICK),
        ROLLOUTS.new(Key("prod", "bot"), spec=spec | {"clusterPolicy": "safe"}),
        ROLLOUTS.new(Key("default", "other"), spec=spec | {"policy": "safe"}),
    ]
    file.write_text(yaml.safe_dump_all(documents))
    assert read_policy(file) == parse(PolicySpec, QUICK)
    lines = rampgate("validate", "-f", file).stdout.splitlines()
    assert lines[0].startswith("ClusterRolloutPolicy safe is valid")
    assert lines[1:] == [
        "ModelRollout bot is valid.",
        "ModelRollout other is valid; RolloutPolicy safe was not given.",
    ]
