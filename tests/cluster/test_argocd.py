"""The health check, run in the Lua that Argo CD has, on the statuses of a real run."""

import yaml
from lupa.lua51 import LuaRuntime

from rampgate.kube.calls import ROLLOUTS
from tests.support.cluster import MANIFESTS
from tests.support.tenant import LASTING


def health(rollout):
    [script] = yaml.safe_load((MANIFESTS / "argocd/health.yaml").read_text())["data"].values()
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(rollout, recursive=True)
    return lua.execute(script).status


def test_health_follows_the_run(tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"))
    tenant.until(phase="Idle")
    idle = tenant.get(ROLLOUTS)
    assert health(idle) == "Healthy"
    assert health(idle | {"metadata": {"generation": 2}}) == "Progressing"
    outage = {"outage": {"message": "Clients' requests are failing."}}
    assert health(idle | {"status": idle["status"] | outage}) == "Degraded"

    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    for command, status, expected in [
        ({}, {"run": 1}, "Progressing"),
        ({"pause": {}}, {"reason": "Paused"}, "Suspended"),
        ({"rollback": {}}, {"phase": "RolledBack"}, "Degraded"),
        ({"retry": {"run": 1}, "resume": {}}, {"run": 2}, "Progressing"),
        ({"promote": {"run": 2, "reason": "test"}}, {"phase": "Promoted"}, "Healthy"),
    ]:
        tenant.command(**command)
        tenant.until(**status)
        assert health(tenant.get(ROLLOUTS)) == expected
