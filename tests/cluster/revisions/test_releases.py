"""Releases by a change of the template, against a real API server."""

import signal

import pytest

from rampgate.cluster.revisions.manifests import STANDING_LABEL
from rampgate.cluster.revisions.template import read_template_status
from rampgate.kube.calls import CONFIG_MAPS, DEPLOYMENTS, ROLLOUTS, SERVICES
from rampgate.kube.rollouts import status_of
from rampgate.spec.base import REVISION_LABEL
from tests.support.processes import eventually
from tests.support.templates import controller_process
from tests.support.tenant import LASTING, NAME, RouterProcess

TEMPLATE = {"workloadRef": {"name": NAME}}


@pytest.fixture(scope="module", autouse=True)
def controller(cluster, tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('controller')}/rampgate.db"
    with controller_process(cluster, database) as running:
        yield running


def test_the_first_revision_serves_and_the_template_is_never_written(tenant, team):
    team.set_template(replicas=3)
    before = tenant.get(DEPLOYMENTS)
    first = team.add_rollout(replicas=None)
    eventually(lambda: team.replicas() == {first: 3})
    eventually(lambda: tenant.condition("Ready") == "True")
    assert tenant.get(DEPLOYMENTS) == before

    made = [
        item for kind in (DEPLOYMENTS, SERVICES, CONFIG_MAPS) for item in team.made(kind).values()
    ]
    assert len(made) == 3
    for item in made:
        assert "ownerReferences" not in item["metadata"]
        assert all(name.startswith("rampgate.dev/") for name in item["metadata"]["labels"])
    deployment, service, copy = made
    pod = deployment["spec"]["template"]
    assert pod["metadata"]["labels"]["app"] == NAME
    assert deployment["spec"]["selector"] == {"matchLabels": {REVISION_LABEL: first}}
    assert service["spec"]["selector"] == {REVISION_LABEL: first}
    assert [port["port"] for port in service["spec"]["ports"]] == [8000, 9000]
    assert pod["spec"]["containers"][0]["envFrom"] == [
        {"configMapRef": {"name": copy["metadata"]["name"]}}
    ]
    assert copy["data"] == {"P": "Be kind."}

    team.set_template(replicas=0)
    template = {"name": NAME, "generation": before["metadata"]["generation"] + 1, "revision": first}
    assert tenant.until(template=template)["run"] == 0
    assert team.replicas() == {first: 3}


def test_a_config_map_is_released_and_taken_back_and_wait_speaks_of_it(tenant, team):
    first = team.add_rollout()
    team.set_prompt("Be brief.")
    second = tenant.until(run=1)["candidate"]
    texts = {name: item["data"]["P"] for name, item in team.made(CONFIG_MAPS).items()}
    assert texts == {f"{first}-prompt": "Be kind.", f"{second}-prompt": "Be brief."}
    team.set_prompt("Be kind.")
    assert tenant.cli("wait", NAME, "--timeout=60s").returncode == 0
    tenant.until(phase="Idle", reason="CandidateRemoved", serving=first)


def test_a_revert_is_a_rollback_which_lasts_until_a_retry(tenant, team):
    first = team.add_rollout()
    second = team.promote("model:2")
    team.set_template("model:1")
    assert tenant.until(phase="RolledBack", serving=first)["run"] == 1
    eventually(lambda: tenant.condition("Ready") == "True")

    team.set_template("model:2")
    eventually(lambda: tenant.condition("Stalled") == "True")
    uid = team.made()[second]["metadata"]["uid"]
    tenant.send(DEPLOYMENTS.delete(tenant.key(second)))
    eventually(lambda: second in team.made() and team.made()[second]["metadata"]["uid"] != uid)
    assert tenant.cli("wait", NAME, "--timeout=60s").returncode == 1
    tenant.until(run=1, serving=first, retryable=second)
    tenant.command(retry={"run": 1})
    tenant.until(run=2, candidate=second)


def test_a_run_starts_no_pod_while_a_service_would_lead_to_it(tenant, team):
    ports = [{"port": 80, "targetPort": "http"}]
    tenant.create(SERVICES, "front", spec={"selector": {"app": NAME}, "ports": ports})
    first = team.add_rollout()
    team.set_template("model:2")
    status = tenant.until(phase="Holding", reason="AwaitingRouting", saying="Service front")
    tenant.command(promote={"run": 1, "reason": "haste"})
    tenant.until(saying="refused")
    assert team.replicas() == {first: 2, status["candidate"]: 0}
    routers = {"app.kubernetes.io/component": "router", "rampgate.dev/rollout": NAME}
    tenant.patch(SERVICES, "front", {"spec": {"selector": routers | {"app": None}}})
    tenant.until(saying="'percent': 50")


def test_a_restart_of_the_template_restarts_the_live_revisions(tenant, team):
    team.add_rollout()
    team.release("model:2")
    run = status_of(tenant.get(ROLLOUTS)).state.run
    tenant.kubectl("rollout", "restart", f"deployment/{NAME}")
    template = tenant.get(DEPLOYMENTS)
    restart = template["spec"]["template"]["metadata"]["annotations"]

    def annotations():
        return [d["spec"]["template"]["metadata"].get("annotations") for d in team.made().values()]

    eventually(lambda: annotations() == [restart, restart])
    eventually(
        lambda: tenant.status()["template"]["generation"] == template["metadata"]["generation"]
    )
    assert status_of(tenant.get(ROLLOUTS)).state.run.id == run.id


def test_old_revisions_go_whole_and_a_deletion_leaves_the_serving_one(
    tenant, team, controller, tmp_path
):
    first = team.add_rollout(replicas=4, revisionHistoryLimit=0, maxSurge=1)
    team.set_template("model:2")
    second = tenant.until(run=1)["candidate"]
    tenant.command(rollback={})
    tenant.until(phase="RolledBack")
    assert team.revisions() == {first, second}
    with RouterProcess(
        tenant, controller.url, tmp_path
    ):  # Pods go once it says that they are idle.
        third = team.release("model:3")
        eventually(lambda: team.revisions() == {first, third}, timeout=60)
        eventually(lambda: team.replicas()[first] < 4, timeout=60)
    tenant.send(ROLLOUTS.delete(tenant.key()))
    eventually(lambda: not tenant.get(ROLLOUTS))
    assert (team.revisions(), team.replicas()) == ({first}, {first: 4})
    assert (len(team.made(SERVICES)), len(team.made(CONFIG_MAPS))) == (1, 1)


def test_with_status_and_database_lost_the_objects_say_what_served(cluster, tenant, team):
    first = team.add_rollout()
    second = team.promote("model:2")
    third = team.release("model:3")
    tenant.command(rollback={})

    def standings():
        return {
            name: d["metadata"]["labels"].get(STANDING_LABEL) for name, d in team.made().items()
        }

    eventually(lambda: standings() == {first: "retired", second: "serving", third: "rolled-back"})

    # The database knows nothing of another namespace.
    backup = [*team.made(CONFIG_MAPS).values(), *team.made().values()]
    backup += [tenant.get(CONFIG_MAPS, "prompt"), tenant.get(DEPLOYMENTS)]
    tenant._clear()
    tenant.namespace = cluster.new_namespace()
    for item in backup:
        kind = DEPLOYMENTS if "spec" in item else CONFIG_MAPS
        kept = {name: item["metadata"].get(name) for name in ("labels", "annotations")}
        fields = {name: item[name] for name in ("spec", "data") if name in item}
        tenant.create(kind, item["metadata"]["name"], kept, **fields)
    tenant.apply(LASTING, **TEMPLATE, replicas=2)
    tenant.until(run=0, serving=second, previous=first, reason="CandidateRejected")
    eventually(lambda: set(team.made(SERVICES)) == {first, second, third})


def test_a_template_that_makes_no_revision_says_why_and_stops_nothing(tenant, team):
    tenant.apply(LASTING, workloadRef={"name": "typo"})
    tenant.until(reason="InvalidSpec", saying="there is no Deployment typo")
    tenant.apply(LASTING, **TEMPLATE, port="web")
    tenant.until(reason="InvalidSpec", saying="no port web, only http and grpc")
    team.add_rollout()
    second = team.release("model:2")
    tenant.send(CONFIG_MAPS.delete(tenant.key("prompt")))
    tenant.until(run=1, candidate=second, saying="need the ConfigMap prompt")
    tenant.send(DEPLOYMENTS.delete(tenant.key()))
    tenant.until(run=1, candidate=second, saying="there is no Deployment bot")
    assert status_of(tenant.get(ROLLOUTS)).state.run.share == 0.5


def test_wait_does_not_take_the_last_release_for_a_change_that_is_unseen(tenant, team, controller):
    team.add_rollout()
    team.promote("model:2")
    controller.process.popen.send_signal(signal.SIGSTOP)
    try:
        assert tenant.cli("wait", NAME, "--timeout=1ms").returncode == 0
        team.set_prompt("Be brief.")
        assert "No verdict" in tenant.cli("wait", NAME, "--timeout=1ms").stderr
    finally:
        controller.process.popen.send_signal(signal.SIGCONT)


def test_a_revision_that_a_service_is_pinned_to_outlasts_a_revert_and_a_deletion(tenant, team):
    first = team.add_rollout(revisionHistoryLimit=0)
    second = team.promote("model:2")
    eventually(lambda: team.replicas()[second] == 2)
    spec = {"selector": {REVISION_LABEL: second}, "ports": [{"port": 8000}]}
    tenant.create(SERVICES, "front", spec=spec)
    team.set_template("model:1")
    tenant.until(serving=first, saying="the Service front sends its clients")
    tenant.send(ROLLOUTS.delete(tenant.key()))
    eventually(lambda: not tenant.get(ROLLOUTS))
    assert team.replicas() == {first: 2, second: 2}


def test_a_rollout_that_had_a_stable_takes_a_template_and_leaves_that_unscaled(tenant, team):
    team.set_template(replicas=3)
    ready = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), 3)
    tenant.patch(DEPLOYMENTS, NAME, {"status": ready | {"observedGeneration": 2}}, "status")
    tenant.apply(LASTING, stable=tenant.backend("v1", workload={"name": NAME}))
    tenant.until(serving="v1")
    tenant.apply(LASTING, **TEMPLATE, scaleDownAfter="0s")
    first = tenant.until(run=0, previous="v1")["serving"]
    eventually(lambda: team.replicas() == {first: 3})
    team.release("model:2")
    [earlier] = status_of(tenant.get(ROLLOUTS)).state.earlier
    assert (earlier.parked_replicas, tenant.get(DEPLOYMENTS)["spec"]["replicas"]) == (None, 0)


def test_an_object_that_has_a_revisions_name_and_is_anothers_is_left_alone(cluster, tenant, team):
    name = read_template_status(cluster.api, tenant.key(), NAME).revision
    theirs = tenant.create(CONFIG_MAPS, f"{name}-prompt", data={"P": "Be rude."})
    tenant.apply(LASTING, **TEMPLATE)
    tenant.until(reason="InvalidSpec", saying=f"the ConfigMap {name}-prompt is not Rampgate's")
    assert (team.replicas(), tenant.get(CONFIG_MAPS, f"{name}-prompt")) == ({name: 0}, theirs)


def test_a_paused_template_waits_and_a_lost_status_goes_on_from_the_database(tenant, team):
    team.add_rollout()
    tenant.patch(DEPLOYMENTS, NAME, {"spec": {"paused": True}})
    team.set_template("model:2")
    tenant.until(run=0, reason="AwaitingTemplate", saying="is paused")
    tenant.patch(DEPLOYMENTS, NAME, {"spec": {"paused": False}})
    tenant.until(run=1, saying="'percent': 50")
    run = status_of(tenant.get(ROLLOUTS)).state.run
    tenant.patch(ROLLOUTS, NAME, {"status": None}, "status")
    tenant.until(run=1, candidate=run.candidate.name, saying="'percent': 50")
    assert status_of(tenant.get(ROLLOUTS)).state.run.salt == run.salt
