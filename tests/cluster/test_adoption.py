"""How a team's Service comes to lead to the routers, stays there through applies, and leaves."""

import json
import subprocess
import sys

import pytest
import yaml

from rampgate.cluster import adoption
from rampgate.cluster.endpoints import SLICES
from rampgate.cluster.labels import declared_selector, selector_of
from rampgate.cluster.repointing import FORMER_PODS_ANNOTATION
from rampgate.cluster.routers.manifests import LAST_STATUS_ANNOTATION, ROUTER_KINDS
from rampgate.errors import UserError
from rampgate.kube.calls import DEPLOYMENTS, PODS, ROLLOUT_LABEL, ROLLOUTS, SERVICES, ApiCall
from rampgate.kube.rollouts import KubeRollouts
from rampgate.spec.resources import Key
from tests.support.cluster import NAMESPACES
from tests.support.processes import eventually
from tests.support.programs import program
from tests.support.router_pods import (
    ROUTERS,
    pods_come_up,
    route,
    router_container,
    router_pod,
    served,
    service,
)
from tests.support.routes import set_endpoint
from tests.support.templates import team  # noqa: F401
from tests.support.tenant import LASTING, NAME, ControllerProcess

pytestmark = pytest.mark.usefixtures("controller")

IMPATIENT = """
from rampgate.cluster.revisions import template_watch
from rampgate.cluster.routers import manager, manifests
from rampgate.__main__ import main
template_watch.SETTLE_SECONDS = manager._UNUSED_SECONDS = 0.3
manifests.LINGER = 0
main()
"""
WEB = {"name": "web", "port": 80, "targetPort": "model"}
GRPC = {"name": "grpc", "port": 81, "targetPort": 9000}
PORTS = [{"name": "model", "containerPort": 8000}, {"name": "grpc", "containerPort": 9000}]


@pytest.fixture(scope="module")
def controller(cluster, tmp_path_factory):
    process = ControllerProcess(cluster, f"sqlite:///{tmp_path_factory.mktemp('db')}/rampgate.db")
    process._command = (sys.executable, "-c", IMPATIENT, *process._command[1:])
    with process:
        yield process


@pytest.fixture(autouse=True)
def no_nodes_to_wait_for(monkeypatch):
    monkeypatch.setattr(adoption, "_PROPAGATION", 0)


def manifest(selector, *ports):
    return SERVICES.new(Key("", NAME), spec={"selector": selector, "ports": list(ports)})


def commands(tenant):
    return KubeRollouts(tenant.cluster.kubeconfig, namespace=tenant.namespace)


def adopt(tenant):
    return "\n".join(adoption.adopt(commands(tenant), NAME, NAME, 30))


def eject(tenant, force=False):
    return "\n".join(adoption.eject(commands(tenant), NAME, force))


def to_commit(printed):
    """The `spec` of each block of YAML."""
    blocks = (block for block in printed.split("\n\n") if block.startswith("    spec:"))
    return [yaml.safe_load(block)["spec"] for block in blocks]


def is_ready(tenant):
    return eventually(lambda: pods_come_up(tenant) and tenant.condition("Ready") == "True")


def version(tenant):
    return tenant.get(SERVICES)["metadata"]["resourceVersion"]


def history(tenant, since):
    """Each selector and first target that the Service has had after that version."""
    query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": 1}
    path = SERVICES.path(tenant.namespace, fieldSelector=f"metadata.name={NAME}", **query)
    events = map(json.loads, tenant.cluster.kubectl("get", f"--raw={path}").splitlines())
    specs = (event["object"]["spec"] for event in events)
    return [(spec["selector"], spec["ports"][0]["targetPort"]) for spec in specs]


def applier(tenant, tool, folder):
    def kubectl(body):
        options = ["--server-side"] if tool == "server-side" else []
        tenant.kubectl("apply", *options, "-f", "-", stdin=json.dumps(body))

    def helm(body):
        (folder / "templates").mkdir(exist_ok=True)
        (folder / "Chart.yaml").write_text("{apiVersion: v2, name: bot, version: 1.0.0}")
        (folder / "templates" / "service.yaml").write_text(yaml.safe_dump(body))
        place = ("-n", tenant.namespace, "--kubeconfig", tenant.cluster.kubeconfig)
        mode = f"--server-side={str(tool == 'helm').lower()}"
        command = (program("helm"), "upgrade", "--install", NAME, folder, mode, *place)
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    return helm if "helm" in tool else kubectl


def is_disowned(tenant):
    return "f:selector" not in str(tenant.get(SERVICES)["metadata"]["managedFields"])


def test_a_service_is_taken_only_by_adopt_and_given_back_by_eject(tenant):
    before = service(tenant, NAME, "v1", port=443)
    tenant.apply(LASTING, stable=served(tenant, "v1", create=False))
    tenant.until(saying=f"`rampgate adopt {NAME}`")
    early = tenant.cli("adopt", NAME, "--timeout=1s")
    assert (early.returncode, "0 ready pods" in early.stderr) == (2, True), early.stderr
    assert tenant.get(SERVICES) == before

    pods_come_up(tenant)
    assert tenant.cli("adopt", NAME).returncode == 0
    assert route(tenant) == (selector_of(tenant.key()), 443, 8080)
    assert route(tenant, "v1") == ({"app": "v1"}, 8000, "model")
    set_endpoint(tenant, "v1", port_name="")
    eventually(lambda: tenant.condition("Ready") == "True")

    # GitOps puts the old selector back.
    tenant.patch(SERVICES, NAME, {"spec": {"selector": {"app": "v1"}}})
    eventually(lambda: route(tenant) == (selector_of(tenant.key()), 443, 8080))

    assert tenant.cli("eject", NAME).returncode == 0
    eventually(lambda: tenant.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"] == 0)
    tenant.until(saying="was ejected")
    assert tenant.get(SERVICES)["spec"] == before["spec"]


@pytest.mark.parametrize("rival", ["adopts it too", "edits it"])
def test_adopt_outlasts_another_writer_of_the_service(tenant, monkeypatch, rival):
    service(tenant, NAME, "v1")
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    pods_come_up(tenant)
    cluster = KubeRollouts(tenant.cluster.kubeconfig, namespace=tenant.namespace)
    send = cluster.api.send
    patches = []

    def send_after_the_rival(call):
        if call.method == "PATCH" and "spec" in call.body:
            patches.append(call.body)
            edit = {"metadata": {"annotations": {"edited": "yes"}}}
            tenant.patch(SERVICES, NAME, edit if rival == "edits it" else call.body)
        return send(call)

    monkeypatch.setattr(cluster.api, "send", send_after_the_rival)
    assert "now go through the routers" in "".join(adoption.adopt(cluster, NAME, NAME, 30))
    assert tenant.get(SERVICES)["spec"]["selector"] == selector_of(tenant.key())
    assert len(patches) == (2 if rival == "edits it" else 1)


def test_adopt_refuses_a_service_that_is_also_the_backend(tenant):
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    refused = tenant.cli("adopt", NAME, "--service=v1")
    assert (refused.returncode, "would lead back" in refused.stderr) == (2, True), refused.stderr
    assert route(tenant, "v1") == ({"app": "v1"}, 8000, "model")


@pytest.mark.parametrize(
    ("tool", "port"),
    [
        ("client-side", WEB),
        ("client-side", {"port": 8000}),
        ("server-side", {"port": 8000}),
        ("helm", WEB),
    ],
)
def test_an_adopted_service_is_applied_again_and_then_committed(tenant, tool, port, tmp_path):
    apply = applier(tenant, tool, tmp_path)
    in_git = manifest({"app": "v1"}, port)
    apply(in_git)
    tenant.apply(LASTING, stable=served(tenant, "v1", create=False))
    pods_come_up(tenant)
    [commit] = to_commit(adopt(tenant))

    on_routers = selector_of(tenant.key()), 8080
    on_pods = {"app": "v1"}, port.get("targetPort", 8000)
    adopted = version(tenant)
    for _ in range(2):
        apply(in_git)
        eventually(lambda: route(tenant)[::2] == on_routers and is_disowned(tenant))
    states = history(tenant, adopted)
    assert on_pods in states
    assert all(state in (on_pods, on_routers) for state in states), states

    apply(in_git | {"spec": commit})
    eventually(lambda: ROLLOUT_LABEL not in tenant.get(SERVICES)["metadata"].get("labels", {}))
    assert route(tenant)[::2] == (declared_selector(tenant.key()), 8080)
    apply(in_git)
    tenant.until(saying="does not lead to the routers")
    assert route(tenant)[::2] == on_pods


def test_an_adopted_service_stays_so_when_its_team_changes_to_server_side_apply(tenant, tmp_path):
    in_git = manifest({"app": "v1"}, WEB)
    applier(tenant, "client-side", tmp_path)(in_git)
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    pods_come_up(tenant)
    adopt(tenant)
    on_routers = selector_of(tenant.key()), 8080
    for tool in ("client-side", "server-side", "server-side", "client-side", "server-side"):
        applier(tenant, tool, tmp_path)(in_git)
        assert ROLLOUT_LABEL in tenant.get(SERVICES)["metadata"].get("labels", {}), tool
        eventually(lambda: route(tenant)[::2] == on_routers and is_disowned(tenant))


def test_helm_3_is_kept_from_merging_two_selectors_into_one_that_matches_nothing(tenant, tmp_path):
    apply = applier(tenant, "helm, client-side", tmp_path)
    in_git = manifest({"app": "v1"}, WEB)
    apply(in_git)
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    pods_come_up(tenant)
    [commit] = to_commit(adopt(tenant))
    adopted = version(tenant)
    with pytest.raises(AssertionError, match="Commit the selector that `rampgate adopt` prints"):
        apply(in_git)
    apply(in_git | {"spec": commit})
    assert all(state == (selector_of(tenant.key()), 8080) for state in history(tenant, adopted))


def test_the_former_selector_is_refused_once_its_pods_are_gone(tenant):
    def run_pod(name, labels):
        container = {"name": "main", "image": "any"}
        tenant.create(PODS, name, {"labels": labels}, spec={"containers": [container]})
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        tenant.patch(PODS, name, {"status": ready}, "status")

    def apply():
        return tenant.cluster.run("apply", "-n", tenant.namespace, "-f-", stdin=json.dumps(in_git))

    in_git = manifest({"app": "v1", "team": "search"}, WEB)
    apply()
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    run_pod("v1", in_git["spec"]["selector"])
    run_pod("router", selector_of(tenant.key()))
    pods_come_up(tenant)
    adopt(tenant)
    assert apply().returncode == 0
    eventually(lambda: route(tenant)[0] == selector_of(tenant.key()) and is_disowned(tenant))

    tenant.send(PODS.delete(tenant.key("v1")))
    # The selector's pods are looked for whenever a backend's endpoints come or go.
    tenant.send(SLICES.delete(tenant.key("v1")))
    eventually(lambda: FORMER_PODS_ANNOTATION in tenant.get(SERVICES)["metadata"]["annotations"])
    assert "no ready pod has this selector any more" in apply().stderr
    assert route(tenant)[0] == selector_of(tenant.key())
    eject(tenant)
    assert route(tenant)[0] == {"app": "v1"}


def test_a_service_that_the_first_release_adopted_keeps_working(tenant):
    in_git = manifest({"app": "v1"}, WEB)
    tenant.cluster.apply(tenant.namespace, in_git)
    selector = {"app": None} | selector_of(tenant.key())
    as_adopted = {"selector": selector, "ports": [WEB | {"targetPort": 8080}]}
    tenant.patch(
        SERVICES, NAME, {"metadata": {"labels": {ROLLOUT_LABEL: NAME}}, "spec": as_adopted}
    )
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    is_ready(tenant)
    eventually(lambda: is_disowned(tenant))
    before = version(tenant)

    tenant.cluster.apply(tenant.namespace, manifest({"app": "v1"}, GRPC, WEB))
    tenant.until(saying="81 of the Service bot leads to 9000, which routers do not carry")
    assert tenant.condition("Ready") == "False"
    assert "which routers do not carry" in tenant.status()["outage"]["message"]
    eventually(lambda: route(tenant)[0] == selector_of(tenant.key()))
    targets = {each["port"]: each["targetPort"] for each in tenant.get(SERVICES)["spec"]["ports"]}
    assert targets == {80: 8080, 81: 9000}
    selectors = [selector for selector, _ in history(tenant, before)]
    assert all(each in ({"app": "v1"}, selector_of(tenant.key())) for each in selectors)

    tenant.apply(LASTING, stable=served(tenant, "v1"), router={"ports": PORTS})
    eventually(lambda: "--relay=9000" in router_container(tenant)["args"])
    pods_come_up(tenant)
    tenant.until(saying="the Service v1 of v1 has none")
    ports = [*tenant.get(SERVICES, "v1")["spec"]["ports"], {"name": "grpc", "port": 9000}]
    tenant.patch(SERVICES, "v1", {"spec": {"ports": ports}})
    is_ready(tenant)


def test_adopt_takes_every_port_or_none(tenant):
    udp = {"name": "stats", "port": 8125, "protocol": "UDP"}
    tenant.cluster.apply(tenant.namespace, manifest({"app": "v1"}, GRPC, WEB, udp))
    tenant.apply(LASTING, stable=served(tenant, "v1", create=False))
    with pytest.raises(UserError, match=r"several ports; list .* spec\.router\.ports"):
        adopt(tenant)
    tenant.apply(LASTING, stable=served(tenant, "v1", create=False), router={"ports": PORTS})
    with pytest.raises(UserError, match="port 8125 of the Service bot is UDP"):
        adopt(tenant)

    tenant.cluster.apply(tenant.namespace, manifest({"app": "v1"}, GRPC, WEB))
    ports = tenant.get(SERVICES)["spec"]["ports"]
    lacking = "The Service v1 does not exist"  # Said once nothing else is in the way.
    eventually(lambda: pods_come_up(tenant) and lacking in str(tenant.status()["conditions"]))
    assert to_commit(adopt(tenant)) == [{"selector": declared_selector(tenant.key())}]
    assert tenant.get(SERVICES)["spec"]["ports"] == ports
    behind = tenant.get(SERVICES, "v1")["spec"]["ports"]
    assert [(each["port"], each["targetPort"]) for each in behind] == [(8000, 8000), (9000, 9000)]


def test_a_team_moves_on_and_leaves_by_commits_and_its_service_is_never_written(tenant, team):  # noqa: F811
    ports = WEB | {"targetPort": "http"}, GRPC
    tenant.cluster.apply(tenant.namespace, manifest({"app": NAME}, *ports))
    first = version(tenant)
    serving = team.add_rollout()
    is_ready(tenant)
    tenant.until(saying="change its selector to")
    declared = {
        (each.get("name"), each["containerPort"]) for each in router_container(tenant)["ports"]
    }
    assert declared >= {("http", 8000), ("grpc", 9000)}
    assert version(tenant) == first

    selector = declared_selector(tenant.key())
    assert selector.items() <= router_pod(tenant)["metadata"]["labels"].items()
    tenant.cluster.apply(tenant.namespace, manifest(selector, *ports))
    committed = version(tenant)
    eventually(lambda: not tenant.status()["warnings"])
    team.set_prompt("Be curt.")
    team.release("model:2")

    printed = eject(tenant)
    template, back = to_commit(printed)
    [container] = template["template"]["spec"]["containers"]
    assert (template["replicas"], container["image"]) == (2, "model:1")
    assert container["envFrom"] == [{"configMapRef": {"name": "prompt"}}]
    assert f"kubectl get configmap {serving}-prompt" in printed
    assert back == {"selector": {"app": NAME}}

    tenant.send(ROLLOUTS.delete(tenant.key()))
    eventually(lambda: not tenant.get(ROLLOUTS))
    assert serving in router_pod(tenant)["metadata"]["annotations"][LAST_STATUS_ANNOTATION]
    assert history(tenant, committed) == []
    assert all(tenant.get(kind, ROUTERS) for kind in ROUTER_KINDS if kind.name[0] != "H")

    tenant.cluster.apply(tenant.namespace, manifest(back["selector"], *ports))
    eventually(lambda: not any(tenant.get(kind, ROUTERS) for kind in ROUTER_KINDS))


@pytest.mark.parametrize("tool", ["client-side", "server-side"])
def test_a_forced_eject_keeps_the_routers_for_the_next_apply(tenant, tool, tmp_path):
    apply = applier(tenant, tool, tmp_path)
    in_git = manifest(declared_selector(tenant.key()), {"port": 80, "targetPort": 8080})
    apply(in_git)
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    is_ready(tenant)
    [commit] = to_commit(eject(tenant))
    assert commit == {"selector": {"app": "v1"}, "ports": [{"port": 80, "targetPort": "model"}]}
    assert route(tenant)[0] == declared_selector(tenant.key())

    assert "they keep running" in eject(tenant, force=True)
    assert route(tenant) == ({"app": "v1"}, 80, "model")
    tenant.until(saying="was ejected")
    assert to_commit(eject(tenant))[0]["selector"] == {"app": "v1"}
    assert tenant.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"] == 2
    apply(in_git)
    assert route(tenant) == (declared_selector(tenant.key()), 80, 8080)
    is_ready(tenant)


def test_a_declared_selector_that_reaches_no_router_is_never_ready(tenant):
    selector = declared_selector(tenant.key()) | {"team": "search"}
    tenant.cluster.apply(tenant.namespace, manifest(selector, {"port": 80, "targetPort": "http"}))
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    pods_come_up(tenant)
    tenant.until(saying="reaches no pod, since routers lack {team: search}")
    assert tenant.condition("Ready") == "False"
    labelled = {"podTemplate": {"metadata": {"labels": {"team": "search"}}}}
    tenant.apply(LASTING, stable=served(tenant, "v1"), router=labelled)
    is_ready(tenant)

    # It may be on its way back, so the controller does not take its name.
    tenant.send(SERVICES.delete(tenant.key()))
    eventually(lambda: tenant.condition("Ready") == "False")
    assert not tenant.get(SERVICES)


def test_the_routers_own_ports_give_way_only_after_their_service_has_moved(tenant):
    def listening():
        return {
            each for each in router_container(tenant)["args"] if "listen" in each or "relay" in each
        }

    tenant.apply(LASTING, stable=served(tenant, "v1"))
    is_ready(tenant)
    names = {"http": 80, "admin": 8080, "metrics": 9090}
    ports = [{"name": name, "containerPort": number} for name, number in names.items()]
    tenant.apply(LASTING, stable=served(tenant, "v1"), router={"ports": ports})
    eventually(lambda: listening() == {"--listen=[::]:80", "--also-listen=8080", "--relay=9090"})
    tenant.until(saying="restarting to listen on the port")
    assert route(tenant)[2] == 8080

    eventually(lambda: pods_come_up(tenant) and "--relay=8080" in listening())
    assert listening() == {"--listen=[::]:80", "--relay=8080", "--relay=9090"}
    assert route(tenant)[2] == 80
    container = router_container(tenant)
    declared = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert declared == names | {"router-metrics": 9091}
    assert container["readinessProbe"]["httpGet"]["port"] == 9091
    eventually(lambda: len(tenant.get(SERVICES)["spec"]["ports"]) == 3)

    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    tenant.send(NAMESPACES.patch(Key("", tenant.namespace), restricted))
    pod = PODS.new(tenant.key("router"), spec=router_pod(tenant)["spec"])
    assert pod["spec"]["securityContext"]["sysctls"]
    assert tenant.send(ApiCall("POST", PODS.path(tenant.namespace, dryRun="All"), pod))
