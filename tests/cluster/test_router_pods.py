"""What a router's pod is given, as the API server stores it."""

from rampgate.cluster.routers import manifests
from rampgate.kube.calls import DEPLOYMENTS
from rampgate.spec.backend import Backend
from rampgate.spec.rollout import RouterSpec


def test_a_pod_gets_certificates_and_proxies_and_assumes_no_family_or_user(tenant):
    tls = {field: {"secret": {"name": "tls", "key": field}} for field in ("ca", "cert", "key")}
    backend = Backend.model_validate({"name": "v1", "service": {"name": "v1"}, "tls": tls})
    secrets = dict.fromkeys(manifests.secrets_of([backend]), True)
    settings = manifests.RouterPodSettings("image", "url", egress={"HTTPS_PROXY": "proxy:3128"})
    body = manifests.deployment(tenant.key(), RouterSpec(), settings, secrets, 1)
    stored = tenant.send(DEPLOYMENTS.create(body))

    assert manifests.mounted_in(stored) == {"tls/ca", "tls/cert", "tls/key"}
    pod = stored["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {each.pop("name"): each for each in container["env"]}
    assert variables["HTTPS_PROXY"] == {"value": "proxy:3128"}
    in_secret = {"name": "rampgate-egress", "key": "HTTPS_PROXY", "optional": True}
    assert variables["https_proxy"] == {"valueFrom": {"secretKeyRef": in_secret}}
    assert {"--listen=[::]:8080", "--metrics=[::]:9090"} <= set(container["args"])
    security = pod["securityContext"] | container["securityContext"]
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & security.keys()
