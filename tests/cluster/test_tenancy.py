"""What a namespace's own people may do, and what the controller may not."""

import json

import pytest

from rampgate.kube.calls import DEPLOYMENTS, ROLLOUT_LABEL, ROLLOUTS, SERVICES, ApiRefused, Kind
from rampgate.kube.client import KubeClient, load_credentials
from tests.support.cluster import SYSTEM
from tests.support.processes import Process, eventually
from tests.support.programs import program
from tests.support.tenant import QUICK

CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
SECRETS = Kind("v1", "Secret", "secrets")
STABLE = {"name": "v1", "service": {"name": "v1"}}
ROLES = ("viewer", "on-call", "reviewer", "outcome-reporter", "author", "router")
POD = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
BODIES = {
    CONFIG_MAPS: {},
    SERVICES: {"spec": {"ports": [{"port": 80}]}},
    DEPLOYMENTS: {"spec": {"selector": {"matchLabels": {"app": "a"}}, "template": POD}},
}


@pytest.fixture(scope="module", autouse=True)
def aggregated(cluster):
    """Kubernetes' own controller fills the roles admin, edit and view."""
    options = ("--controllers=clusterrole-aggregation", "--leader-elect=false", "--secure-port=0")
    manager = program("kube-controller-manager")
    with Process(manager, f"--kubeconfig={cluster.kubeconfig}", *options):
        wanted = ("modelrollouts/scale", "deployments", "rolebindings")
        admin = ("get", "clusterrole/admin", "-o=json")
        eventually(lambda: all(each in cluster.kubectl(*admin) for each in wanted), 120, 0.5)
        yield


def kubeconfig_with(tenant, role):
    account = tenant.cluster.account(tenant.namespace, role)
    kubeconfig = tenant.cluster.kubeconfig_of(tenant.namespace, account)
    eventually(lambda: tenant.kubectl("get", "rampgate", kubeconfig=kubeconfig) is not None)
    return kubeconfig


def client_with(tenant, role):
    return KubeClient(load_credentials(kubeconfig_with(tenant, role)))


@pytest.fixture
def as_controller(cluster):
    return KubeClient(load_credentials(cluster.kubeconfig_of(SYSTEM, "rampgate-controller")))


def test_a_namespaces_admin_deploys_a_rollout_and_binds_every_role(tenant):
    admin = kubeconfig_with(tenant, "admin")
    items = tenant.documents(QUICK, workloadRef={"name": "bot"}, replicas=1)
    documents = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    tenant.kubectl("apply", "-f-", stdin=documents, kubeconfig=admin)
    tenant.kubectl("scale", "mr/bot", "--replicas=3", kubeconfig=admin)
    assert tenant.get(ROLLOUTS)["spec"]["replicas"] == 3
    for role in ROLES:
        binding = ("rolebinding", role, f"--clusterrole=rampgate-{role}", "--user=someone")
        tenant.kubectl("create", *binding, kubeconfig=admin)
    tenant.kubectl("get", "clusterrolloutpolicies", kubeconfig=admin)
    asked = ("auth", "can-i", "create", "clusterrolloutpolicies", "-A")
    assert tenant.cluster.run(*asked, kubeconfig=admin).stdout.strip() == "no"


def test_an_editor_gives_commands_and_a_viewer_only_reads(tenant):
    tenant.apply(QUICK, stable=STABLE)
    pause = ROLLOUTS.patch(tenant.key(), {"status": {"commands": {"pause": {}}}}, "status")
    editor, viewer = client_with(tenant, "edit"), client_with(tenant, "view")
    assert editor.send(pause)
    with pytest.raises(ApiRefused, match="and nothing else in status"):
        editor.send(ROLLOUTS.patch(tenant.key(), {"status": {"serving": "v0"}}, "status"))
    assert viewer.send(ROLLOUTS.get(tenant.key()))
    with pytest.raises(ApiRefused, match="cannot patch"):
        viewer.send(pause)


@pytest.mark.parametrize(
    "fields",
    [
        {"workloadRef": {"name": "bot"}, "stable": None},
        {"router": {"podTemplate": {"spec": {"nodeSelector": {"pool": "gpu"}}}}},
    ],
)
def test_only_someone_who_may_deploy_has_pods_made_from_a_template(tenant, fields):
    author = client_with(tenant, "rampgate-author")
    spec = {"policy": "bot", "stable": STABLE}
    with pytest.raises(ApiRefused, match="who may create Deployments"):
        author.send(ROLLOUTS.create(ROLLOUTS.new(tenant.key(), spec=spec | fields)))
    author.send(ROLLOUTS.create(ROLLOUTS.new(tenant.key(), spec=spec)))
    change = ROLLOUTS.patch(tenant.key(), {"spec": fields})
    with pytest.raises(ApiRefused, match="who may create Deployments"):
        author.send(change)
    client_with(tenant, "edit").send(change)
    assert author.send(ROLLOUTS.patch(tenant.key(), {"spec": {"suspend": True}}))


@pytest.mark.parametrize("kind", BODIES, ids=lambda kind: kind.name)
def test_the_controller_writes_its_own_objects_and_none_of_a_teams(tenant, as_controller, kind):
    labelled = {"labels": {ROLLOUT_LABEL: "bot"}}
    tenant.create(kind, "theirs", **BODIES[kind])
    with pytest.raises(ApiRefused, match="forbidden"):
        as_controller.send(kind.patch(tenant.key("theirs"), {"metadata": labelled}))
    for call in (
        kind.create(kind.new(tenant.key("new"), **BODIES[kind])),
        kind.delete(tenant.key("theirs")),
    ):
        with pytest.raises(ApiRefused, match="may write only what has the label"):
            as_controller.send(call)
    assert as_controller.send(kind.create(kind.new(tenant.key("own"), labelled, **BODIES[kind])))
    assert as_controller.send(kind.delete(tenant.key("own")))


def test_the_controller_reads_no_secret_and_changes_no_spec(tenant, as_controller):
    tenant.create(SECRETS, "key")
    for call in (SECRETS.get(tenant.key("key")), SECRETS.list(), SECRETS.list(SYSTEM)):
        with pytest.raises(ApiRefused, match="forbidden"):
            as_controller.send(call)
    tenant.apply(QUICK, stable=STABLE)
    with pytest.raises(ApiRefused, match="may not change a rollout's spec"):
        as_controller.send(ROLLOUTS.patch(tenant.key(), {"spec": {"policy": "other"}}))
