"""The pages and /metrics under Kubernetes RBAC, on a real API server."""

import contextlib
import json

import httpx
import pytest

from tests.support.tenant import LASTING, NAME, ControllerProcess, Tenant

TABS = ("", "/history", "/plan", "/preflight", "/answers", "/review")


@pytest.fixture(scope="module")
def controller(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("controller")
    pager = {"pagerDuty": {"routingKey": {"env": "UNSET"}}, "namespaces": ["payments"]}
    (folder / "config.yaml").write_text(json.dumps({"notifiers": {"payments": pager}}))
    arguments = ("--external-routers", f"--config={folder}/config.yaml")
    with ControllerProcess(cluster, f"sqlite:///{folder}/rampgate.db", *arguments) as running:
        yield running


@pytest.fixture(scope="module")
def home(cluster, controller):
    with contextlib.ExitStack() as stack:
        tenant = Tenant(cluster, stack)
        tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
        tenant.until(run=1)
        yield tenant


@pytest.fixture
def signed_in(cluster, controller, home):
    with contextlib.ExitStack() as stack:

        def sign_in(role, namespace=home.namespace):
            token = cluster.token_of(namespace, cluster.account(namespace, role), "rampgate")
            client = stack.enter_context(httpx.Client(base_url=controller.url, timeout=60))
            assert client.post("/sign-in", data={"token": token}).status_code == 303
            return client

        yield sign_in


def test_a_viewer_can_neither_command_nor_read_captured_text(signed_in, home):
    viewer, page = signed_in("rampgate-viewer"), f"/rollouts/{home.key()}"
    codes = {tab: viewer.get(page + tab).status_code for tab in TABS}
    assert codes == dict.fromkeys(TABS, 200) | {"/answers": 403, "/review": 403}
    overview = viewer.get(page).text
    assert "data-command" not in overview and "/answers" not in overview
    assert f"kubectl rampgate rollback {NAME} -n {home.namespace}" in overview
    assert viewer.post(f"/v1{page}/commands", json={"rollback": {}}).status_code == 403
    assert viewer.get(f"/v1{page}/report").status_code == 200
    assert home.status()["phase"] != "RolledBack"


def test_commanding_and_reading_are_separate_rights(signed_in, home):
    page = f"/rollouts/{home.key()}"
    on_call, reviewer = signed_in("rampgate-on-call"), signed_in("rampgate-reviewer")
    assert 'data-command="rollback"' in on_call.get(page).text
    assert "data-command" not in reviewer.get(page).text
    assert [c.get(f"{page}/answers").status_code for c in (on_call, reviewer)] == [403, 200]


def test_a_rollout_is_named_only_to_those_who_may_view_it(signed_in, cluster, controller, home):
    viewer, stranger = (
        signed_in("rampgate-viewer"),
        signed_in("rampgate-viewer", cluster.new_namespace()),
    )
    for path in ("/", "/metrics"):
        assert home.namespace in viewer.get(path).text
        assert home.namespace not in stranger.get(path).raise_for_status().text
    anonymous = httpx.get(f"{controller.url}/metrics").text
    assert "rampgate_rollouts{" in anonymous and home.namespace not in anonymous
    assert httpx.get(controller.url).status_code == 401


def test_a_tenant_cannot_name_another_teams_pager(home):
    backends = {"stable": home.backend("v1"), "candidate": home.backend("v2")}
    home.apply(LASTING, "loud", notify=["payments"], **backends)
    status = home.until("loud", reason="InvalidSpec", saying="spec.notify[0]")
    assert status["run"] == 0
