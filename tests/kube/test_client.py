"""Finding the cluster as kubectl does, and saying what is wrong."""

import json
import os
import subprocess
import sys

import pytest

from rampgate.errors import Unreachable, UserError
from rampgate.kube.rollouts import KubeRollouts
from rampgate.spec.status import Commands, Rollback
from tests.support.processes import free_port
from tests.support.tenant import LASTING, NAME

STABLE = {"name": "v1", "url": "http://127.0.0.1:1"}


def test_of_several_kubeconfigs_the_first_names_the_context(cluster, tmp_path, monkeypatch):
    later = json.loads(cluster.kubeconfig.read_text())
    context = {"cluster": "test", "user": "test", "namespace": "other"}
    later |= {"current-context": "other", "contexts": [{"name": "other", "context": context}]}
    (tmp_path / "later").write_text(json.dumps(later))
    (tmp_path / "empty").touch()
    files = (tmp_path / "empty", tmp_path / "missing", cluster.kubeconfig, tmp_path / "later")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))
    assert KubeRollouts().namespace == "default"
    assert KubeRollouts(context="other").namespace == "other"
    assert KubeRollouts(context="other", namespace="given").namespace == "given"
    assert KubeRollouts().whoami() == "admin"


def test_a_credential_plugin_is_run(cluster):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": cluster.token}}
    plugin = {"apiVersion": version, "command": "echo", "args": [json.dumps(answer)]}
    assert KubeRollouts(cluster.write_kubeconfig({"exec": plugin})).whoami() == "admin"


def test_a_second_rollback_leaves_users_where_the_one_that_waits_has_sent_them(tenant):
    tenant.apply(LASTING, stable=STABLE)
    tenant.command(pause={}, rollback={"to": "v0"})
    cluster = KubeRollouts(tenant.cluster.kubeconfig, namespace=tenant.namespace)
    cluster.command(NAME, Commands(rollback=Rollback(reason="INC-42")))
    commands = tenant.status()["commands"]
    assert (commands["pause"], commands["rollback"]) == ({}, {"reason": "INC-42", "to": "v0"})


def test_each_failure_names_its_cause(tenant, tmp_path):
    plane, viewer = tenant.cluster, tenant.cluster.account(tenant.namespace, "rampgate-viewer")
    tenant.apply(LASTING, stable=STABLE)
    (tmp_path / "broken").write_text("users: [{token: hunter2")
    causes = {
        "does not exist": (tmp_path / "missing",),
        "not valid YAML$": (tmp_path / "broken",),
        "no context prod; give --context, one of test": (plane.kubeconfig, "prod"),
        f"no rollout {NAME} in namespace default": (plane.kubeconfig,),
        "does not accept your credentials": (plane.write_kubeconfig({"token": "old"}),),
        'cannot patch resource "modelrollouts/status"': (
            plane.kubeconfig_of(tenant.namespace, viewer),
        ),
    }
    for cause, arguments in causes.items():
        with pytest.raises(UserError, match=cause):
            KubeRollouts(*arguments).command(NAME, Commands(rollback=Rollback()))
    with pytest.raises(Unreachable, match="Connection refused"):
        KubeRollouts(plane.write_kubeconfig({"token": plane.token}, port=free_port())).get(NAME)


def test_the_way_to_the_admin_api_says_what_it_lacks(tenant):
    viewer = tenant.cluster.kubeconfig_of(
        tenant.namespace, tenant.cluster.account(tenant.namespace)
    )
    for kubeconfig, cause in [
        (viewer, "Role rampgate-connect in rampgate-system"),
        (tenant.cluster.kubeconfig, "no controller pod is ready in rampgate-system"),
    ]:
        with pytest.raises(UserError, match=cause), KubeRollouts(kubeconfig).admin():
            pass


@pytest.mark.parametrize(
    ("module", "slow"),
    [
        (
            "rampgate.kube.rollouts",
            {"httpx", "aiohttp", "numpy", "kubernetes.client.api.core_v1_api"},
        ),
        ("rampgate.cluster.routes.rollback", {"httpx", "aiohttp", "numpy", "sqlalchemy"}),
        ("rampgate.app.router", {"numpy", "scipy", "fastapi", "sqlalchemy"}),
    ],
)
def test_nothing_slow_is_imported(module, slow):
    script = f"import sys, {module}; print(*sys.modules)"
    assert not slow & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
