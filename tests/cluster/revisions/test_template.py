"""What makes a revision, and what its objects are."""

import copy

import pytest
import yaml

from rampgate.cluster.revisions import manifests, template_watch
from rampgate.cluster.revisions.exposure import exposing
from rampgate.cluster.revisions.template import Template, config_map_names, ports_of
from rampgate.cluster.revisions.template_watch import TemplateWatch
from rampgate.control.rollout_file import RolloutFile
from rampgate.errors import UserError
from rampgate.kube.calls import CONFIG_MAPS, DEPLOYMENTS, POLICIES, ROLLOUTS, SERVICES
from rampgate.kube.informer import Informer
from rampgate.lifecycle.revision_names import is_revision_name
from rampgate.spec.resources import Key
from tests.support.processes import rampgate
from tests.support.templates import pod
from tests.support.tenant import LASTING

BOT = Key("shop", "bot")
WHOLE = {"name": "settings"}
ONE_KEY = WHOLE | {"items": [{"key": "a", "path": "a"}]}
FROM_KEY = {"name": "A", "valueFrom": {"configMapKeyRef": WHOLE | {"key": "a"}}}
USES = {
    "volume": {"volumes": [{"name": "v", "configMap": WHOLE}]},
    "volume items": {"volumes": [{"name": "v", "configMap": ONE_KEY}]},
    "projected": {"volumes": [{"name": "v", "projected": {"sources": [{"configMap": WHOLE}]}}]},
    "env": {"containers": [{"name": "c", "env": [FROM_KEY]}]},
    "envFrom": {"containers": [{"name": "c", "envFrom": [{"configMapRef": WHOLE}]}]},
    "init": {"initContainers": [{"name": "i", "envFrom": [{"configMapRef": WHOLE}]}]},
}


def template(spec=USES["volume"], settings=None, rollout=BOT, annotations=None, **pod_metadata):
    own = {"strategy": {"type": "Recreate"}, "progressDeadlineSeconds": 600, "replicas": 0}
    own["template"] = {
        "metadata": {"labels": {"app": "bot"}} | pod_metadata,
        "spec": {"containers": [{"name": "c"}]} | copy.deepcopy(spec),
    }
    deployment = DEPLOYMENTS.new(BOT, {"annotations": annotations or {}}, spec=own)
    settings = {"data": {"a": "1"}} if settings is None else settings
    return Template(rollout, deployment, dict.fromkeys(config_map_names(deployment), settings))


@pytest.mark.parametrize("use", USES)
def test_a_config_map_is_part_of_a_revision_however_it_is_used(use):
    made = template(USES[use])
    [copied] = manifests.config_maps(made)
    deployment = manifests.deployment(made, surge_is_limited=False)
    assert config_map_names(deployment) == [copied["metadata"]["name"]]
    assert manifests.template_of(deployment) == made.pod == template(USES[use]).pod
    assert template(USES[use], {"data": {"a": "2"}}).revision != made.revision
    other_key = template(USES[use], {"data": {"a": "1"}, "binaryData": {"b": "AA=="}})
    assert (other_key.revision == made.revision) == (use in ("volume items", "env"))


def test_what_no_pod_sees_makes_no_revision():
    relabelled = {"data": {"a": "1"}, "metadata": {"labels": {"chart": "2"}, "uid": "new"}}
    restarted = template(settings=relabelled)
    restarted.pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/restartedAt": "noon"}
    assert restarted.revision == template().revision != template(labels={"app": "b"}).revision


def test_an_absent_config_map_is_refused_unless_optional_and_then_stays_absent():
    assert "need the ConfigMap settings" in template(settings={}).problem
    optional = {"volumes": [{"name": "v", "configMap": WHOLE | {"optional": True}}]}
    absent = template(optional, {})
    assert (absent.problem, manifests.config_maps(absent)) == (None, [])
    assert config_map_names(manifests.deployment(absent, False)) != ["settings"]
    assert template(optional).revision != absent.revision


@pytest.mark.parametrize("by", ["its own annotation", "the template's", "the cluster"])
def test_a_shared_config_map_is_neither_copied_nor_released(by):
    name = "kube-root-ca.crt" if by == "the cluster" else "settings"
    own = {"rampgate.dev/shared": "true"} if by == "its own annotation" else {}
    listed = {"rampgate.dev/shared-config-maps": "ca, settings"} if by == "the template's" else {}
    before, after = (
        template(
            {"volumes": [{"name": "v", "configMap": {"name": name}}]},
            {"metadata": {"annotations": own}, "data": {"a": text}},
            annotations=listed,
        )
        for text in "12"
    )
    assert (before.revision, manifests.config_maps(before)) == (after.revision, [])
    assert manifests.deployment(before, False)["spec"]["template"]["spec"] == before.pod["spec"]


def test_a_restart_is_passed_on_once_and_taking_it_away_is_none():
    def restarted(time):
        made = template()
        made.pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/restartedAt": time}
        return made

    annotations = manifests.deployment(restarted("noon"), False)["metadata"]["annotations"]
    revision = {"restart": annotations[manifests.RESTART_ANNOTATION]}
    assert manifests.restart(restarted("noon"), revision, False) is None
    assert manifests.restart(template(), revision, False) is None
    assert "night" in str(manifests.restart(restarted("night"), revision, False))


@pytest.mark.parametrize("name", ["b" * 63, "7b.v1", "a" * 39 + "-" + "b" * 23])
def test_the_api_server_takes_the_objects_of_any_name_and_ports(tenant, name):
    ports = [{"name": "http", "containerPort": 80}, {"containerPort": 81}, {"containerPort": 82}]
    twins = [{"name": "http", "containerPort": 90}, {"containerPort": 80}]
    twins += [{"containerPort": 53, "protocol": "UDP"}]
    spec = {
        "containers": [
            {"name": "a", "image": "a", "ports": ports},
            {"name": "b", "image": "b", "ports": twins},
        ],
        "volumes": [{"name": "v", "configMap": {"name": "c" * 253}}],
    }
    made = template(spec, rollout=tenant.key(name))
    assert is_revision_name(made.rollout, made.revision)
    tenant.send(DEPLOYMENTS.create(manifests.deployment(made, True)))
    tenant.send(CONFIG_MAPS.create(*manifests.config_maps(made)))
    body = manifests.service(made.rollout, made.revision, ports_of(made.pod))
    service = tenant.send(SERVICES.create(body))
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [80, 81, 82, 90]


@pytest.mark.parametrize(
    ("selector", "port", "labels", "holds"),
    [
        ({"app": "bot"}, {"targetPort": "http"}, {}, True),
        ({"app": "bot"}, {"targetPort": 9000}, {}, True),
        ({"app": "bot"}, {"name": "metrics", "targetPort": 8000}, {}, True),
        ({"app": "bot"}, {"name": "metrics", "targetPort": 9090}, {}, False),
        ({"app": "bot"}, {"targetPort": "http"}, {"rampgate.dev/monitoring-only": "true"}, False),
        ({"app": "bot", "tier": "web"}, {"targetPort": "http"}, {}, False),
        ({}, {"targetPort": 8000}, {}, False),
    ],
)
def test_which_services_would_send_clients_to_a_candidate(selector, port, labels, holds):
    spec = {"selector": selector, "ports": [{"port": 80} | port]}
    revision = {"pod_labels": {"app": "bot"}, "ports": ports_of(pod())}
    found = exposing([SERVICES.new(BOT, {"labels": labels}, spec=spec)], revision, 8000)
    assert found == (("bot",) if holds else ())


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


async def test_a_change_counts_once_all_of_it_has_stood_a_while(api, tenant, team, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(template_watch, "time", clock)
    informers = [Informer(api, kind, lambda *_: None) for kind in (DEPLOYMENTS, CONFIG_MAPS)]
    watch = TemplateWatch(api, *informers, lambda key: None)

    async def after(seconds):
        clock.now += seconds
        for informer in informers:
            await informer._list()
        return await watch.read(tenant.key(), "bot")

    assert not (await after(0)).settled
    assert (await after(6)).settled
    team.set_template(replicas=3)
    assert (await after(0)).settled
    team.set_prompt("Be brief.")
    half = await after(0)
    team.set_template("model:2")
    assert not (await after(4)).settled
    assert not (await after(4)).settled
    whole = await after(2)
    assert whole.settled
    assert whole.revision != half.revision


def test_a_file_with_a_template_is_checked_and_is_not_run(tmp_path):
    policy = POLICIES.new(BOT, spec=LASTING)
    rollout = ROLLOUTS.new(BOT, spec={"policy": "bot", "workloadRef": {"name": "bot"}})
    (file := tmp_path / "bot.yaml").write_text(yaml.safe_dump_all([policy, rollout]))
    checked = rampgate("validate", "-f", file)
    assert (checked.returncode, "It needs a cluster" in checked.stdout) == (0, True)
    with pytest.raises(UserError, match=r"spec\.workloadRef: needs a cluster"):
        RolloutFile(file, None)
