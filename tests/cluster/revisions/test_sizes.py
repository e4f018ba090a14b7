"""Revisions are sized through a real API server, with pods that take a while to stop."""

import contextlib
import itertools

import pytest

from rampgate.errors import UserError
from rampgate.kube.calls import DEPLOYMENTS, PODS, ROLLOUTS, dig, key_of
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.spec.base import REVISION_LABEL
from tests.support.processes import eventually
from tests.support.templates import Team, controller_process
from tests.support.tenant import RouterProcess

RUNNING = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
ROUNDS_TO_STOP = 4


class TeamWithPods(Team):
    """A pod that is deleted lingers, and its Deployment's status no longer counts it."""

    most_pods = 0

    def _report(self):
        self._api = KubeClient(load_credentials(self.tenant.cluster.kubeconfig))
        self._names, stopping = itertools.count(), {}
        while not self._stop.wait(0.1):
            for item in self._list(DEPLOYMENTS):
                if item["status"].get("observedGeneration") != item["metadata"]["generation"]:
                    with contextlib.suppress(UserError):
                        self._scale(item)
            pods = self._list(PODS)
            self.most_pods = max(self.most_pods, len(pods))
            for key in (key_of(pod) for pod in pods if dig(pod, "metadata", "deletionTimestamp")):
                stopping[key] = stopping.get(key, 0) + 1
                if stopping[key] == ROUNDS_TO_STOP:
                    self._api.send(PODS.patch(key, {"metadata": {"finalizers": None}}))

    def _list(self, kind, selector=REVISION_LABEL):
        return self._api.send(kind.list(self.tenant.namespace, labelSelector=selector))["items"]

    def _scale(self, item):
        replicas, template = item["spec"]["replicas"], item["spec"]["template"]
        pods = self._list(PODS, f"{REVISION_LABEL}={key_of(item).name}")
        live = [pod for pod in pods if not dig(pod, "metadata", "deletionTimestamp")]
        for pod in live[replicas:]:
            self._api.send(PODS.delete(key_of(pod)))
        for _ in range(replicas - len(live)):
            key = self.tenant.key(f"pod-{next(self._names)}")
            metadata = {"labels": template["metadata"]["labels"], "finalizers": ["test.example/a"]}
            self._api.send(PODS.create(PODS.new(key, metadata, spec=template["spec"])))
            self._api.send(PODS.patch(key, {"status": RUNNING}, "status"))
        status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), replicas)
        status["observedGeneration"] = item["metadata"]["generation"]
        self._api.send(DEPLOYMENTS.patch(key_of(item), {"status": status}, "status"))


@pytest.fixture
def team(tenant, cluster, tmp_path):
    with (
        controller_process(cluster, f"sqlite:///{tmp_path}/rampgate.db") as controller,
        TeamWithPods(tenant) as playing,
    ):
        playing.controller = controller
        yield playing


def test_an_autoscaler_and_a_rollback_stay_within_the_surge(tenant, team, tmp_path):
    stable = team.add_rollout(replicas=None, maxSurge=1)
    with RouterProcess(tenant, team.controller.url, tmp_path):  # It confirms each shift.
        tenant.kubectl("scale", "modelrollout/bot", "--replicas=2")
        candidate = team.release("model:2")
        tenant.patch(ROLLOUTS, "bot", {"spec": {"replicas": 6}}, "scale")
        eventually(lambda: team.replicas() == {stable: 4, candidate: 3})
        tenant.until(run=1, replicas=7)
        scale = tenant.send(ROLLOUTS.get(tenant.key(), "scale"))
        eventually(lambda: len(selected(tenant, scale["status"]["selector"])) == 7)
        assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (6, 7)

        answer = tenant.cli("rollback", "bot")
        assert f"of users are still on {candidate}" in answer.stdout
        eventually(lambda: team.replicas() == {stable: 6, candidate: 0})
        eventually(lambda: "leaving" not in tenant.status()["state"])
    assert team.most_pods == 7


def selected(tenant, selector):
    return tenant.send(PODS.list(tenant.namespace, labelSelector=selector))["items"]
