"""A real Kubernetes API on loopback: etcd and kube-apiserver, with RBAC and no controllers.

So no pod ever runs and nothing is collected. A test plays those parts by writing status.
"""

import json
import os
import secrets
import subprocess
import uuid
from pathlib import Path

import pytest
import trustme
import yaml

from rampgate.kube.calls import POLICIES, ApiCall, Kind
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.spec.resources import Key
from tests.support.processes import Process, eventually, free_port
from tests.support.programs import OLDEST_KUBERNETES, program

MANIFESTS = Path(__file__).parents[2] / "manifests"
SYSTEM = "rampgate-system"
NAMESPACES = Kind("v1", "Namespace", "namespaces")
ACCOUNTS = Kind("v1", "ServiceAccount", "serviceaccounts")


class ControlPlane:
    def __init__(self, folder, version=None):
        self.folder = folder
        oldest = os.environ.get("RAMPGATE_KUBERNETES") == "oldest"
        self.version = version or (OLDEST_KUBERNETES if oldest else None)
        self.port, self._etcd_url = free_port(), f"http://127.0.0.1:{free_port()}"
        self._etcd = self._server = None
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.pem")
        serving = self.authority.issue_cert("127.0.0.1")
        serving.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(folder / "accounts.pem")
        self.token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig({"token": self.token})
        self.api = KubeClient(load_credentials(self.kubeconfig))

    def __enter__(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self._etcd = Process(
            program("etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._etcd.stop()

    def start(self):
        """Start the API server. After `stop`, it comes back with the same address and objects."""
        self._server = Process(
            program("kube-apiserver", self.version),
            f"--etcd-servers={self._etcd_url}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # It would refuse a loopback address.
            f"--tls-cert-file={self.folder / 'server.pem'}",
            f"--tls-private-key-file={self.folder / 'server.pem'}",
            f"--client-ca-file={self.folder / 'ca.pem'}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.folder / 'accounts.pem'}",
            f"--service-account-signing-key-file={self.folder / 'accounts.pem'}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",  # As OpenShift does.
            "--disable-admission-plugins=ServiceAccount",
        )
        try:
            eventually(lambda: self.kubectl("get", "--raw=/readyz"), timeout=180, interval=0.5)
        except AssertionError as error:
            raise AssertionError(self._server.output[-3000:]) from error

    def stop(self):
        if self._server:
            self._server.kill()
            self._server = None

    def install(self):
        """Apply the default manifests, as a user would."""
        self.kubectl("apply", "-k", MANIFESTS)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        # The API server takes a second or so to begin enforcing an admission policy.
        spec = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 100}}]}
        probe = json.dumps(POLICIES.new(Key("default", "probe"), spec=spec))
        create = ("create", "--dry-run=server", "-f", "-")
        eventually(lambda: "at or below 50" in self.run(*create, stdin=probe).stderr)

    def run(self, *arguments, kubeconfig=None, stdin=None):
        """Run kubectl, whatever comes of it."""
        config = [f"--kubeconfig={kubeconfig or self.kubeconfig}", f"--cache-dir={self.folder}"]
        command = [program("kubectl", self.version), *config, *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=200)

    def kubectl(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def helm(self, *arguments):
        command = [program("helm"), f"--kubeconfig={self.kubeconfig}", *map(str, arguments)]
        environment = os.environ | {"KUBECACHEDIR": str(self.folder)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, namespace, *objects):
        self.kubectl("apply", "-n", namespace, "-f", "-", stdin=yaml.safe_dump_all(objects))

    def new_namespace(self):
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.api.send(NAMESPACES.create(NAMESPACES.new(Key("", name))))
        return name

    def account(self, namespace, *cluster_roles):
        """The name of a new ServiceAccount, which has these roles in its own namespace."""
        name = f"account-{uuid.uuid4().hex[:8]}"
        self.api.send(ACCOUNTS.create(ACCOUNTS.new(Key(namespace, name))))
        for role in cluster_roles:
            self.bind(namespace, role, {"kind": "ServiceAccount", "name": name})
        return name

    def bind(self, namespace, role, subject, role_kind="ClusterRole"):
        """With no namespace, the role is bound in all of them."""
        name = "RoleBinding" if namespace else "ClusterRoleBinding"
        kind = Kind("rbac.authorization.k8s.io/v1", name, f"{name.lower()}s")
        key, reference = Key(namespace, uuid.uuid4().hex), {"kind": role_kind, "name": role}
        self.api.send(kind.create(kind.new(key, roleRef=reference, subjects=[subject])))

    def token_of(self, namespace, account, audience=None):
        body = {"spec": {"audiences": [audience] if audience else []}}
        call = ApiCall("POST", ACCOUNTS.path(namespace, account, "token"), body)
        return self.api.send(call)["status"]["token"]

    def kubeconfig_of(self, namespace, account):
        return self.write_kubeconfig({"token": self.token_of(namespace, account)}, namespace)

    def certificate_kubeconfig(self, user, namespace):
        path = self.folder / f"{uuid.uuid4().hex}.pem"
        issued = self.authority.issue_cert("client.test", common_name=user)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
        return self.write_kubeconfig(
            {"client-certificate": str(path), "client-key": str(path)}, namespace
        )

    def write_kubeconfig(self, user, namespace=None, port=None):
        cluster = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority": str(self.folder / "ca.pem"),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": context}],
        }
        path = self.folder / f"kubeconfig-{uuid.uuid4().hex}"
        path.write_text(json.dumps(config))
        return path


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A control plane with Rampgate's manifests applied, and no controller running."""
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.install()
        yield plane
