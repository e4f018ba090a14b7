"""Each form of a kubeconfig gives the user that the real kubectl gets, or fails as that does."""

import base64
import json
import os
import ssl
import time
from pathlib import Path

import pytest
import yaml
from kubernetes.config import incluster_config

from rampgate.errors import Unreachable, UserError
from rampgate.kube import kubeconfig as kubeconfigs
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, ApiCall
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.spec.resources import Key
from tests.support.models import ModelServer, Reply
from tests.support.proxies import PASSWORD, ForwardProxy, SheddingProxy
from tests.support.tenant import LASTING, NAME

V1 = "client.authentication.k8s.io/v1"
WHO = ApiCall(
    "POST",
    "/apis/authentication.k8s.io/v1/selfsubjectreviews",
    {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"},
)


def encoded(data):
    return base64.b64encode(data).decode()


def plugin(script, **fields):
    usual = {"apiVersion": V1, "interactiveMode": "Never", "command": "sh", "args": ["-c", script]}
    return {"exec": usual | fields}


def credential(version=V1, **status):
    return json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})


def giving(**status):
    return plugin('printf %s "$ANSWER"', env=[{"name": "ANSWER", "value": credential(**status)}])


class Forms:
    """A folder with the files that kubeconfigs name, and what they are made of."""

    def __init__(self, plane, folder):
        self.plane, self.folder = plane, folder
        self.admin = {"token": plane.token}
        self.other = plane.token_of("default", plane.account("default"))
        self.authority = (plane.folder / "ca.pem").read_bytes()
        issued = plane.authority.issue_cert("client.test", common_name="carol")
        self.certificate = issued.cert_chain_pems[0].bytes()
        self.key = issued.private_key_pem.bytes()
        files = {
            "ca.pem": self.authority,
            "carol.pem": self.certificate,
            "carol.key": self.key,
            "token": f"{self.other}\n".encode(),
            "login": f"#!/bin/sh\necho '{credential(token=self.other)}'".encode(),
        }
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "login").chmod(0o755)

    def write(self, user, cluster=None):
        usual = {
            "server": f"https://127.0.0.1:{self.plane.port}",
            "certificate-authority": "ca.pem",
        }
        config = json.loads(self.plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = usual | (cluster or {})
        config["users"] = [{"name": "test", "user": user}]
        (self.folder / "config").write_text(yaml.safe_dump(config))
        return self.folder / "config"

    def named(self, host="api.test"):
        return {"server": f"https://{host}:{self.plane.port}", "tls-server-name": "127.0.0.1"}

    def server_tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.plane.folder / "server.pem")
        return context

    def kubectl_user(self, path):
        done = self.plane.run("auth", "whoami", "-o", "json", kubeconfig=path, stdin="")
        return json.loads(done.stdout)["status"]["userInfo"] if done.returncode == 0 else None

    async def assert_as_kubectl(self, path):
        expected = self.kubectl_user(path)
        assert expected
        assert KubeClient(load_credentials(path)).send(WHO)["status"]["userInfo"] == expected
        async with AsyncKubeClient(load_credentials(path)) as api:
            assert (await api.send(WHO))["status"]["userInfo"] == expected


@pytest.fixture
def forms(cluster, tmp_path):
    return Forms(cluster, tmp_path)


CAROL = {"client-certificate": "carol.pem", "client-key": "carol.key"}
NO_AUTHORITY = {"certificate-authority": None}
HONOURED = {
    "as": lambda f: [f.admin | {"as": "zoë"}],
    "as and its kin": lambda f: [
        f.admin
        | {"as": "bob", "as-uid": "7", "as-groups": ["on-call", "a, b"]}
        | {"as-user-extra": {"acme.com/team": ["red", "blue"], "reason": ["drill"]}}
    ],
    "a token file": lambda f: [{"tokenFile": "token"}],
    "a token file beside a token": lambda f: [f.admin | {"tokenFile": "token"}],
    "a missing token file beside a token": lambda f: [f.admin | {"tokenFile": "gone"}],
    "empty fields": lambda f: [CAROL | {"token": "", "client-key-data": "", "exec": None}],
    "a certificate beside a token": lambda f: [CAROL | f.admin],
    "inline certificates": lambda f: [
        {"client-certificate-data": encoded(f.certificate), "client-key-data": encoded(f.key)},
        NO_AUTHORITY | {"certificate-authority-data": encoded(f.authority)},
    ],
    "a plugin's token": lambda f: [giving(token=f.other)],
    "a plugin's certificate": lambda f: [
        giving(clientCertificateData=f.certificate.decode(), clientKeyData=f.key.decode())
    ],
    "a plugin beside the file": lambda f: [plugin("", command="./login")],
    "a plugin and as": lambda f: [giving(token=f.plane.token) | {"as": "bob"}],
    "a plugin that is not needed": lambda f: [CAROL | plugin("exit 1")],
    "a plugin that asks about the cluster": lambda f: [
        plugin(
            f"case $KUBERNETES_EXEC_INFO in *{encoded(f.authority)[:200]}*) {f.folder}/login; esac",
            provideClusterInfo=True,
        )
    ],
    "tls-server-name": lambda f: [f.admin, f.named("localhost")],
    "no check of the server": lambda f: [
        f.admin,
        NO_AUTHORITY | {"insecure-skip-tls-verify": True},
    ],
    "a server in capitals": lambda f: [CAROL, {"server": f"HTTPS://127.0.0.1:{f.plane.port}/"}],
}
REFUSED = {
    "credential plugin sh failed.*3. log in": lambda f: [plugin("echo log in >&2; exit 3")],
    "no-such-plugin failed.*Get it": lambda f: [
        plugin("", command="no-such-plugin", installHint="Get it.")
    ],
    "failed to decode": lambda f: [plugin("echo hunter2")],
    "gave no token": lambda f: [giving(expirationTimestamp="2040-01-01T00:00:00Z")],
    "does not match": lambda f: [giving(version=f"{V1}beta1", token=f.other)],
    "No such file": lambda f: [{"tokenFile": "gone"}],
    "header cannot": lambda f: [{"token": "hunter2\nmore"}],
    "need a user in `as`": lambda f: [f.admin | {"as-groups": ["on-call"]}],
    "`as` and its kin must": lambda f: [f.admin | {"as": "bob", "as-groups": "on-call"}],
    "cannot impersonate": lambda f: [CAROL | {"as": "admin"}],
    "both token and username": lambda f: [f.admin | {"username": "a", "password": "hunter2"}],
    "not valid and unencrypted PEM": lambda f: [{"client-certificate": "carol.pem"}],
    "auth-provider gcp": lambda f: [{"auth-provider": {"name": "gcp"}}],
    "both certificate-authority and insecure": lambda f: [
        f.admin,
        {"insecure-skip-tls-verify": True},
    ],
    "neither true nor false": lambda f: [
        f.admin,
        NO_AUTHORITY | {"insecure-skip-tls-verify": "false"},
    ],
    "CERTIFICATE_VERIFY_FAILED": lambda f: [f.admin, NO_AUTHORITY],
    "not valid for 'other.test'": lambda f: [f.admin, {"tls-server-name": "other.test"}],
    "a proxy-url that does not": lambda f: [f.admin, {"proxy-url": "ftp://me:hunter2@127.0.0.1"}],
    "no server like": lambda f: [f.admin, {"server": "https://"}],
}


@pytest.mark.parametrize("form", HONOURED)
async def test_both_clients_are_the_user_that_kubectl_is(forms, form):
    await forms.assert_as_kubectl(forms.write(*HONOURED[form](forms)))


@pytest.mark.parametrize("cause", REFUSED)
async def test_what_fails_in_kubectl_fails_with_its_cause_and_no_secret(forms, cause):
    path = forms.write(*REFUSED[cause](forms))
    assert forms.kubectl_user(path) is None
    with pytest.raises(UserError, match=cause) as blocking:
        KubeClient(load_credentials(path)).send(WHO)
    with pytest.raises(UserError, match=cause) as waiting:
        async with AsyncKubeClient(load_credentials(path)) as api:
            await api.send(WHO)
    assert "hunter2" not in f"{blocking.value}{waiting.value}"


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY"])
async def test_a_proxy_carries_every_call(forms, scheme, source, monkeypatch):
    with ForwardProxy(scheme, forms.server_tls() if scheme == "https" else None) as proxy:
        if source == "HTTPS_PROXY":
            monkeypatch.setenv(source, proxy.url)
        await forms.assert_as_kubectl(forms.write(CAROL, forms.named() | {source: proxy.url}))
    assert proxy.hosts == ["api.test"] * 3


def test_all_proxy_is_passed_over_as_kubectl_passes_over_it(forms, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    assert load_credentials(forms.write(CAROL, forms.named())).proxy is None


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_that_refuses_is_named_and_its_password_is_not(forms, scheme):
    with ForwardProxy(scheme) as proxy:
        url = proxy.url.replace("me:", "me:hunter2")
        credentials = load_credentials(forms.write(forms.admin, {"proxy-url": url}))
        with pytest.raises(Unreachable, match="through its proxy") as blocking:
            KubeClient(credentials).send(WHO)
        with pytest.raises(Unreachable, match="through its proxy") as waiting:
            async with AsyncKubeClient(credentials) as api:
                await api.send(WHO)
    assert not any(text in f"{blocking.value}{waiting.value}" for text in ("hunter2", PASSWORD))


def test_of_several_files_the_first_gives_each_entry_with_its_own_paths(forms, monkeypatch):
    (forms.folder / "first").mkdir()
    first = forms.folder / "first/config"
    first.write_text(json.dumps({"users": [{"name": "test", "user": {"tokenFile": "../token"}}]}))
    monkeypatch.setenv("KUBECONFIG", f"{first}{os.pathsep}{forms.write(forms.admin)}")
    user = KubeClient(load_credentials()).send(WHO)["status"]["userInfo"]
    assert user["username"].startswith("system:serviceaccount:")


def test_a_context_whose_user_is_missing_is_not_anonymous(forms):
    path = forms.write({})
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | {"users": []}))
    with pytest.raises(UserError, match="has no user test"):
        load_credentials(path)


def test_a_plugin_runs_again_only_when_its_token_has_expired_or_is_refused(forms):
    answer, runs = forms.folder / "answer", forms.folder / "runs"
    api = KubeClient(load_credentials(forms.write(plugin(f"echo >> {runs}; cat {answer}"))))
    answer.write_text(credential(token="revoked"))
    with pytest.raises(UserError, match="does not accept"):
        api.send(WHO)
    answer.write_text(credential(token=forms.other, expirationTimestamp="2020-01-01T00:00:00Z"))
    api.send(WHO)
    answer.write_text(credential(token=forms.plane.token))
    assert [api.send(WHO)["status"]["userInfo"]["username"] for _ in range(2)] == ["admin"] * 2
    assert runs.read_text() == "\n" * 3


def test_a_pod_reads_its_token_again_and_gives_its_namespace(forms, monkeypatch):
    (forms.folder / "namespace").write_text("shop\n")
    monkeypatch.setattr(kubeconfigs, "POD_ACCOUNT", forms.folder)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    credentials = load_credentials(forms.write({"tokenFile": "token"}))
    assert (credentials.namespace, credentials.identity().token) == ("shop", forms.other)
    (forms.folder / "token").write_text("rotated")
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert credentials.identity().token == "rotated"


@pytest.mark.parametrize(("host", "server"), [("10.96.0.1", "10.96.0.1"), ("fd00::1", "[fd00::1]")])
def test_a_pod_with_no_kubeconfig_has_its_account_and_no_proxy(forms, monkeypatch, host, server):
    monkeypatch.setattr(kubeconfigs, "POD_ACCOUNT", forms.folder)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(forms.folder / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(forms.folder / "ca.pem"))
    variables = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": "443"}
    variables |= {"KUBECONFIG": str(forms.folder / "none"), "POD_NAMESPACE": "shop"}
    for name, value in (variables | {"HTTPS_PROXY": "http://127.0.0.1:1"}).items():
        monkeypatch.setenv(name, value)
    found = load_credentials()
    assert (found.server, found.namespace, found.proxy) == (f"https://{server}:443", "shop", None)
    assert found.identity().token == forms.other


def test_an_oidc_token_is_renewed_only_at_an_issuer_that_is_trusted(forms, monkeypatch):
    def id_token(expires):
        claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode()
        return f"e30.{claims.rstrip('=')}.c2ln"

    fresh = {"id_token": id_token(2**33), "refresh_token": "second", "access_token": "unused"}
    issuer = ModelServer(lambda request: fresh | {"token_endpoint": f"{url}/token"})
    issuer.socket = forms.server_tls().wrap_socket(issuer.socket, server_side=True)
    url = issuer.url.replace("http", "https")
    settings = {"idp-issuer-url": url, "client-id": "cli", "client-secret": "s"}
    settings |= {"id-token": id_token(1), "refresh-token": "first"}
    path = forms.write({"auth-provider": {"name": "oidc", "config": settings}})
    with issuer:
        with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
            load_credentials(path).identity()
        assert not issuer.received
        monkeypatch.setenv("SSL_CERT_FILE", str(forms.folder / "ca.pem"))
        assert load_credentials(path).identity().token == fresh["id_token"]
    saved = yaml.safe_load(Path(path).read_text())["users"][0]["user"]["auth-provider"]["config"]
    assert saved == settings | {"id-token": fresh["id_token"], "refresh-token": "second"}


def shed(code, seconds=None):
    headers = {} if seconds is None else {"retry-after": str(seconds)}
    return Reply({"message": "try again"}, code, headers=headers)


def test_a_rollback_outlasts_an_api_server_that_sheds_load(forms, tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until(run=1)
    with SheddingProxy(forms.plane) as front:
        path = forms.write(forms.admin, {"server": front.url})
        front.refusals = [shed(429, 1), shed(500), shed(503, 0), shed(429), shed(504)]
        front.method = "PATCH"
        done = tenant.cli("rollback", NAME, kubeconfig=path)
        assert done.returncode == 0, done.stderr
        assert not front.refusals
        tenant.until(phase="RolledBack")
    assert not any("authorization" in request.headers for request in front.received)


async def test_the_retries_are_as_many_as_kubectls(forms):
    call = ROLLOUTS.get(Key("default", NAME))
    with SheddingProxy(forms.plane) as front:
        path = forms.write({}, {"server": front.url})
        front.refusals = [shed(429, 0)] * 33
        assert forms.plane.run("get", "--raw", call.path, kubeconfig=path).returncode == 1
        assert len(front.refusals) == 22
        with pytest.raises(Unreachable, match="answered 429"):
            KubeClient(load_credentials(path)).send(call)
        async with AsyncKubeClient(load_credentials(path)) as api:
            with pytest.raises(Unreachable, match="answered 429"):
                await api.send(call)
    assert len(front.received) == 33
