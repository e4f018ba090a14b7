"""Which URLs go through an egress proxy."""

import pytest

from rampgate.egress import proxy_for, shareable_variables

PROXY = "http://proxy:3128"


@pytest.mark.parametrize(
    ("environment", "plain", "secure"),
    [
        ({}, None, None),
        ({"HTTPS_PROXY": "proxy:3128"}, None, PROXY),
        ({"HTTP_PROXY": PROXY, "http_proxy": ""}, PROXY, None),
        ({"https_proxy": PROXY, "HTTPS_PROXY": "other"}, None, PROXY),
        ({"ALL_PROXY": PROXY, "HTTP_PROXY": "other"}, "http://other", PROXY),
    ],
)
def test_each_scheme_has_its_variable(environment, plain, secure):
    assert proxy_for("http://api.example", environment) == plain
    assert proxy_for("https://api.example", environment) == secure


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        (
            "Example.com",
            "example.com A.example.com. example.com:1",
            "anexample.com example.com.org",
        ),
        ("a.org, .example.com", "a.org b.example.com example.com", "b.org"),
        ("*.example.com", "a.example.com", "a.org"),
        ("example.com:443,a.org:80", "example.com a.org:80", "example.com:8443 a.org"),
        ("10.0.0.0/8,192.0.2.1", "10.1.2.3 192.0.2.1:8000", "11.0.0.1 192.0.2.10"),
        ("fd00::/8,[2001:db8::1]:443,::2", "[fd00::1] [2001:db8::1] [::2]", "[2001:db8::1]:1"),
        ("2.1,.,/", "", "192.0.2.1 example.com"),
        ("*", "example.com 192.0.2.1", ""),
        ("", "localhost a.localhost 127.0.0.2 [::1] [::ffff:127.0.0.1]", "model"),
        ("", "model.ns.svc model.ns.svc.cluster.local.", "model.svc.example"),
    ],
)
def test_exceptions(no_proxy, direct, proxied):
    environment = {"HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy}
    hosts = direct.split() + proxied.split()
    assert [h for h in hosts if not proxy_for(f"https://{h}/a", environment)] == direct.split()


@pytest.mark.parametrize("host", ["model", "model.ns.svc.corp", "10.96.0.1"])
def test_a_pod_reaches_its_cluster_directly(host):
    environment = {"HTTPS_PROXY": PROXY, "KUBERNETES_SERVICE_HOST": "10.96.0.1"}
    assert proxy_for(f"https://{host}", environment) is None
    assert proxy_for("https://api.example", environment) == PROXY


def test_a_password_is_not_shared():
    environment = {"https_proxy": "http://me:secret@proxy", "http_proxy": PROXY, "NO_PROXY": "a"}
    assert shareable_variables(environment) == {"HTTP_PROXY": PROXY, "NO_PROXY": "a"}
