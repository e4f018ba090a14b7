"""A status on a real API server: its size, a refused write, and a rollout that is created again."""

from rampgate.kube.calls import ROLLOUTS, Kind
from rampgate.spec.resources import Key
from tests.lifecycle.test_status_size import noise
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME

ADMISSION = "admissionregistration.k8s.io/v1"
POLICY = Kind(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
BINDING = Kind(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings")
CHAT = LASTING | {"protocol": "openai"}


def test_ten_versions_with_long_prompts_fit(controller, tenant):
    stable = tenant.backend("v0", systemPrompt=noise(0))
    for number in range(1, 11):
        prompt = noise(number) if number > 8 else f"{number}{noise(0)}"
        candidate = tenant.backend("v0", systemPrompt=prompt) | {"name": f"v{number}"}
        tenant.apply(CHAT, stable=stable, candidate=candidate)
        tenant.until(run=number)
        tenant.command(promote={"run": number, "reason": "for the test"})
        tenant.until(phase="Promoted", serving=f"v{number}")
    assert tenant.cli("rollback", NAME, "--to", "v1").returncode == 0
    tenant.until(phase="RolledBack", serving="v1")


def test_a_refused_write_shows_in_the_status_and_in_an_event(controller, tenant):
    tenant.apply(LASTING, stable=tenant.backend("v1"))
    tenant.until(reason="NoCandidate")
    rule = {"apiGroups": ["rampgate.dev"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    key = Key("", tenant.namespace)
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["modelrollouts/status"]}]},
        "validations": [
            {
                "expression": f"request.namespace != '{key.name}' || object.status.run == 0",
                "message": "no runs today",
            }
        ],
    }
    tenant.send(POLICY.create(POLICY.new(key, spec=spec)))
    binding = {"policyName": key.name, "validationActions": ["Deny"]}
    tenant.send(BINDING.create(BINDING.new(key, spec=binding)))
    probe = ("patch", "mr", NAME, "--subresource=status", "--type=merge", "--dry-run=server")
    probe += ("-n", tenant.namespace, '-p={"status":{"run":1}}')
    eventually(lambda: "no runs today" in tenant.cluster.run(*probe).stderr)

    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    eventually(lambda: "no runs today" in tenant.status()["message"])
    assert (tenant.status()["reason"], tenant.condition("Stalled")) == ("StatusRefused", "True")
    eventually(lambda: [event["reason"] for event in tenant.events()] == ["StatusRefused"])
    tenant.send(BINDING.delete(key))
    tenant.until(run=1)
    assert tenant.condition("Stalled") == "False"


def test_a_rollout_that_is_deleted_and_applied_again_goes_on(controller, tenant):
    backends = {"stable": tenant.backend("v1"), "candidate": tenant.backend("v2")}

    def recreated(**fields):
        tenant.send(ROLLOUTS.delete(tenant.key()))
        eventually(lambda: not tenant.get(ROLLOUTS))
        tenant.apply(LASTING, **backends)
        return tenant.until(**fields)["state"]

    tenant.apply(LASTING, **backends)
    salt = tenant.until(run=1)["state"]["run"]["salt"]
    assert tenant.cli("veto", NAME, "--reason", "freeze").returncode == 0
    assert recreated(reason="Vetoed")["run"]["salt"] == salt
    assert tenant.cli("rollback", NAME).returncode == 0
    assert "Rolled back" in eventually(lambda: tenant.until(phase="RolledBack")["message"])
    assert tenant.cli("history", NAME, admin=controller).returncode == 0
    assert recreated(phase="RolledBack")["veto"] == "freeze"
