"""The Helm chart: what its values do, that kustomize installs the same, and taking over 0.1.0."""

import json
import subprocess
import tomllib

import pytest
import yaml

from rampgate.spec.config import Config
from rampgate.spec.load import parse
from tests.released.release import released
from tests.support.cluster import MANIFESTS, SYSTEM, ControlPlane
from tests.support.programs import program
from tools.manifests import CHART, HIGH_AVAILABILITY, generated

CONTROLLER = ("Deployment", "rampgate-controller")
CONFIG = {
    "prometheus": {"main": {"url": "http://prometheus:9090"}},
    "judges": {"j": {"url": "https://judge.test/v1", "model": "m", "body": {"seed": 10**7}}},
}
SCHEDULING = {
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "priorityClassName": "system-cluster-critical",
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    ],
}
EVERYTHING = SCHEDULING | {
    "image": {"repository": "registry.test/rampgate", "tag": "7", "pullPolicy": "Always"},
    "replicas": 3,
    "database": {"existingSecret": "postgres", "key": "uri"},
    "config": CONFIG,
    "envSecret": "keys",
    "extraEnv": [{"name": "RAMPGATE_LOG_LEVEL", "value": "debug"}],
    "extraArgs": ["--advertise=http://rampgate.test"],
    "extraVolumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
    "extraVolumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    "resources": {"limits": {"memory": "2Gi"}},
    "podLabels": {"team": "ml", "app.kubernetes.io/name": "other"},
    "podAnnotations": {"note": "a: b"},
    "serviceAccount": {"annotations": {"role": "rampgate"}},
    "routers": {"image": "registry.test/router:7"},
}


def by_name(text):
    found = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(item["kind"], item["metadata"]["name"]): item for item in found}


def template(values, *options, namespace=SYSTEM):
    command = [program("helm"), "template", "rampgate", CHART, "-n", namespace, "-f-", *options]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def rendered(values, *options, **place):
    done = template(values, *options, **place)
    assert done.returncode == 0, done.stderr
    return by_name(done.stdout)


def as_text(item):
    """kustomize adds blank lines to a folded string, such as a long CEL expression."""
    return json.dumps(item, sort_keys=True, indent=1).replace(r"\n\n", r"\n")


def pod_of(objects):
    return objects[CONTROLLER]["spec"]["template"]


def test_the_generated_files_are_those_of_the_chart_and_the_models():
    stale = [path for path, text in generated().items() if (MANIFESTS / path).read_text() != text]
    assert not stale, "run `make manifests`"


def test_the_chart_passes_helms_own_checks_and_has_the_version_of_the_product():
    subprocess.run([program("helm"), "lint", "--strict", CHART], check=True)
    project = tomllib.loads((MANIFESTS.parent / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_the_schema_knows_each_part_of_the_controllers_configuration():
    schema = json.loads((CHART / "values.schema.json").read_text())
    parts = {field.alias for field in Config.model_fields.values()}
    assert set(schema["properties"]["config"]["properties"]) == parts


@pytest.mark.parametrize(
    ("overlay", "options"),
    [("", ()), ("ha", HIGH_AVAILABILITY), ("openshift", ["--set=persistence.fsGroup=null"])],
)
def test_kustomize_installs_what_the_chart_does(overlay, options):
    text = subprocess.check_output(
        [program("kubectl"), "kustomize", MANIFESTS / overlay], text=True
    )
    [hashed] = [name for kind, name in by_name(text) if kind == "ConfigMap"]
    assert text.count(hashed) == 2
    built = by_name(text.replace(hashed, "rampgate-config"))
    del built["Namespace", SYSTEM]
    chart = rendered({}, *options)
    for item in (*built.values(), *chart.values()):
        item["metadata"].setdefault("labels", {})["app.kubernetes.io/part-of"] = "rampgate"
        if item["kind"] == "ConfigMap":
            item["data"] = {name: yaml.safe_load(text) for name, text in item["data"].items()}
    assert built.keys() == chart.keys()
    for name in chart:
        assert as_text(built[name]) == as_text(chart[name]), name


def test_each_value_reaches_the_controller():
    objects = rendered(EVERYTHING)
    pod = pod_of(objects)
    [container] = pod["spec"]["containers"]
    assert {name: pod["spec"][name] for name in SCHEDULING} == SCHEDULING
    assert pod["metadata"]["labels"]["team"] == "ml"
    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "rampgate"
    assert pod["metadata"]["annotations"]["note"] == "a: b"
    assert container["image"] == "registry.test/rampgate:7"
    assert container["imagePullPolicy"] == "Always"
    assert container["args"][-2:] == [
        "--router-image=registry.test/router:7",
        *EVERYTHING["extraArgs"],
    ]
    assert container["env"][0]["valueFrom"] == {"secretKeyRef": {"name": "postgres", "key": "uri"}}
    assert container["env"][-1:] == EVERYTHING["extraEnv"]
    assert container["envFrom"][0]["secretRef"]["name"] == "keys"
    assert container["volumeMounts"][-1:] == EVERYTHING["extraVolumeMounts"]
    assert pod["spec"]["volumes"][-1:] == EVERYTHING["extraVolumes"]
    assert container["resources"]["limits"] == {"memory": "2Gi"}
    assert objects[CONTROLLER]["spec"]["replicas"] == 3
    assert ("PodDisruptionBudget", "rampgate-controller") in objects
    assert ("PersistentVolumeClaim", "rampgate-data") not in objects
    account = objects["ServiceAccount", "rampgate-controller"]
    assert account["metadata"]["annotations"] == {"role": "rampgate"}
    config = yaml.safe_load(objects["ConfigMap", "rampgate-config"]["data"]["config.yaml"])
    assert parse(Config, config) == parse(Config, CONFIG)


def test_a_change_of_the_configuration_restarts_the_controller():
    configs = ({}, CONFIG, CONFIG | {"dashboardUrl": "https://rampgate.test"})
    pods = [pod_of(rendered({"config": each, "crds": {"install": False}})) for each in configs]
    assert pods[0] != pods[1] != pods[2]


def test_an_install_elsewhere_that_creates_no_pods_has_no_right_to():
    values = {"routers": {"external": True}, "rbac": {"createPods": False, "aggregate": False}}
    objects = rendered(values, namespace="123")
    assert "--external-routers" in pod_of(objects)["spec"]["containers"][0]["args"]
    assert ("ClusterRoleBinding", "rampgate-controller-routers") not in objects
    assert {item["metadata"].get("namespace") for item in objects.values()} == {None, "123"}
    assert SYSTEM not in str(objects)
    assert "aggregate-to" not in str(objects)


def test_monitoring_has_the_shipped_alerts_and_dashboard_and_finds_the_controller():
    on = {"enabled": True, "labels": {"release": "prometheus"}}
    parts = dict.fromkeys(("podMonitors", "prometheusRule", "grafanaDashboard"), on)
    objects = rendered({"monitoring": parts})
    rules = yaml.safe_load((MANIFESTS / "monitoring/rules.yaml").read_text())
    assert objects["PrometheusRule", "rampgate"]["spec"] == rules
    dashboard = json.loads(objects["ConfigMap", "rampgate-grafana"]["data"]["rampgate.json"])
    assert dashboard == json.loads((MANIFESTS / "monitoring/grafana.json").read_text())
    monitor = objects["PodMonitor", "rampgate-controller"]
    assert monitor["metadata"]["labels"] == on["labels"]
    assert monitor["spec"]["selector"]["matchLabels"] == pod_of(objects)["metadata"]["labels"]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert ("Secret", endpoint["authorization"]["credentials"]["name"]) in objects


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2}, "more than one needs PostgreSQL"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"config": {"notifier": {}}}, "notifier"),
        ({"image": {"tag": 1.1}}, "/image/tag"),
        ({"persistence": {"size": "10"}}, "/persistence/size"),
        ({"rbac": {"createPods": False}}, "set routers.external"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    done = template(values)
    assert done.returncode and cause in done.stderr


@pytest.mark.slow
def test_helm_takes_over_an_install_of_the_first_release_and_leaves_its_data(tmp_path):
    def uids():
        kept = ("crd/modelrollouts.rampgate.dev", "pvc/rampgate-data")
        return cluster.kubectl("-n", SYSTEM, "get", *kept, "-o=jsonpath={.items[*].metadata.uid}")

    with ControlPlane(tmp_path) as cluster:
        cluster.kubectl("apply", "-k", released("manifests"))
        before = uids()
        upgrade = ("upgrade", "--install", "rampgate", CHART, "-n", SYSTEM)
        cluster.helm(*upgrade, "--take-ownership", "--server-side=false", "--set=image.tag=next")
        live = by_name(cluster.kubectl("-n", SYSTEM, "get", "/".join(CONTROLLER), "-o=yaml"))
        pod = pod_of(live)["spec"]
        assert pod["containers"][0]["image"] == "rampgate:next"
        assert pod["volumes"][-1]["configMap"]["name"] == "rampgate-config"
        assert cluster.kubectl("get", "crd/clusterrolloutpolicies.rampgate.dev")

        (tmp_path / "values.json").write_text(json.dumps(EVERYTHING))
        cluster.helm(*upgrade, "-f", tmp_path / "values.json")
        cluster.helm("uninstall", "rampgate", "-n", SYSTEM)
        assert not cluster.kubectl("-n", SYSTEM, "get", "deployments", "-o=name")
        assert uids() == before
        assert "deletionTimestamp" not in cluster.kubectl("get", "crd,pvc", "-A", "-o=json")
