"""What each shipped role may and may not do, at the API server and at the admin API."""

import contextlib

import httpx
import pytest

from rampgate.cluster.rbac import ClusterAuthorizer
from rampgate.errors import Unreachable, UserError
from rampgate.kube import certificate_tokens
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import POLICIES, ROLLOUTS, ApiRefused, Kind
from rampgate.kube.client import KubeClient, load_credentials
from tests.support.cluster import SYSTEM
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, Tenant

SECRETS = Kind("v1", "Secret", "secrets")
ELSEWHERE = {"serving": {"backend": {"url": "http://127.0.0.1:1"}}}
READ = {"read", "admin: read"}
ALLOWED = {
    "rampgate-viewer": READ,
    "rampgate-on-call": READ | {"command", "admin: command"},
    "rampgate-outcome-reporter": {"admin: report"},
    "rampgate-reviewer": READ | {"admin: read text"},
    "rampgate-author": READ | {"edit rollout", "edit policy"},
    "rampgate-router": {"admin: ship"},
}


@pytest.fixture(scope="module")
def home(cluster, controller):
    with contextlib.ExitStack() as stack:
        tenant = Tenant(cluster, stack)
        tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
        tenant.until(run=1)
        yield tenant


def admin(controller, home, token, method="GET", path="", **options):
    url = f"{controller.url}/v1/rollouts/{home.namespace}/{NAME}{path}"
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx.request(method, url, headers=headers, verify=False, timeout=30, **options)


def abilities(controller, home, token):
    """All that this token's holder manages to do to the rollout."""
    api = KubeClient(load_credentials(home.cluster.write_kubeconfig({"token": token})))
    key, touch = home.key(), {"metadata": {"labels": {"touched": "yes"}}}
    calls = {
        "read": ROLLOUTS.get(key),
        "command": ROLLOUTS.patch(key, {"status": {"commands": {"resume": {}}}}, "status"),
        "redirect": ROLLOUTS.patch(key, {"status": {"state": ELSEWHERE}}, "status"),
        "erase status": ROLLOUTS.patch(key, {"status": None}, "status"),
        "edit rollout": ROLLOUTS.patch(key, touch),
        "edit policy": POLICIES.patch(key, touch),
        "read secrets": SECRETS.list(home.namespace),
    }
    requests = {
        "admin: read": ("GET", "/history", None),
        "admin: read text": ("GET", "/captures", None),
        "admin: command": ("POST", "/commands", {"resume": {}}),
        "admin: report": ("POST", "/outcomes", {"unit": "1", "event": "won"}),
        "admin: ship": ("POST", "/evidence", {}),
    }
    managed = set()
    for name, call in calls.items():
        try:
            api.send(call)
            managed.add(name)
        except ApiRefused as error:
            assert error.code == 403, error
    for name, (method, path, body) in requests.items():
        code = admin(controller, home, token, method, path, json=body).status_code
        assert code == 403 or code < 300 or (name, code) == ("admin: ship", 400), name
        managed |= {name} if code != 403 else set()
    return managed


def token_with(tenant, *roles, audience=None):
    account = tenant.cluster.account(tenant.namespace, *roles)
    return tenant.cluster.token_of(tenant.namespace, account, audience)


@pytest.mark.parametrize("role", ALLOWED)
def test_a_role_may_do_its_own_work_and_no_more(controller, home, role):
    assert abilities(controller, home, token_with(home, role)) == ALLOWED[role]


def test_every_role_in_one_namespace_gives_nothing_in_another(controller, home, tenant):
    token = token_with(tenant, *ALLOWED)
    assert abilities(controller, home, token) == set()
    listed = httpx.get(
        f"{controller.url}/v1/rollouts", headers={"authorization": f"Bearer {token}"}
    )
    assert listed.json() == []


@pytest.mark.parametrize(
    "question",
    ["get secrets", "create pods", "delete modelrollouts", "patch rolloutpolicies", "bind roles"],
)
def test_the_controller_is_no_administrator(home, question):
    account = f"--as=system:serviceaccount:{SYSTEM}:rampgate-controller"
    answer = home.cluster.run("auth", "can-i", *question.split(), "-n", home.namespace, account)
    assert answer.stdout.strip() == "no"


def test_a_token_bound_to_our_audience_is_taken_and_another_is_not(controller, home):
    codes = {
        audience: admin(controller, home, token_with(home, "rampgate-viewer", audience=audience))
        for audience in ("rampgate", "vault")
    }
    assert (codes["rampgate"].status_code, codes["vault"].status_code) == (200, 401)
    assert "state" not in codes["rampgate"].json()


@pytest.mark.parametrize("token", [None, "nonsense", f"{certificate_tokens.PREFIX}never-filed"])
def test_a_caller_with_no_valid_token_is_refused(controller, home, token):
    assert admin(controller, home, token).status_code == 401


async def test_a_controller_that_may_not_check_tokens_asks_callers_to_try_again(tenant):
    kubeconfig = tenant.cluster.kubeconfig_of(
        tenant.namespace, tenant.cluster.account(tenant.namespace)
    )
    async with AsyncKubeClient(load_credentials(kubeconfig)) as api:
        with pytest.raises(Unreachable, match="cannot check tokens"):
            await ClusterAuthorizer(api).identify(tenant.cluster.token)


def test_a_client_certificate_gets_its_own_rights_through_a_ticket(controller, home):
    kubeconfig = home.cluster.certificate_kubeconfig("oncall-1", home.namespace)
    tokens = certificate_tokens.TokenSource(KubeClient(load_credentials(kubeconfig)))
    with pytest.raises(UserError, match="needs the ClusterRole rampgate-ticket"):
        tokens.token()

    home.cluster.bind("", "rampgate-ticket", {"kind": "User", "name": "oncall-1"})
    home.cluster.bind(home.namespace, "rampgate-viewer", {"kind": "User", "name": "oncall-1"})
    ticket = eventually(tokens.token)
    assert admin(controller, home, ticket).status_code == 200
    assert admin(controller, home, ticket, path="/captures").status_code == 403
    filed = home.send(
        certificate_tokens.SIGNING_REQUESTS.get(certificate_tokens.request_key(ticket))
    )
    assert ticket.removeprefix(certificate_tokens.PREFIX) not in str(filed)
    filed["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    assert certificate_tokens.requester_of(filed) is None
