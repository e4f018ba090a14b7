"""What `kubectl get`, `describe` and `explain` show."""

from rampgate.kube.calls import ROLLOUTS
from rampgate.kube.rollouts import status_of
from rampgate.spec.crd import definitions
from rampgate.spec.router_status import read_router_status
from tests.released.release import assert_released_router_accepts
from tests.support.tenant import LASTING


def undescribed(schema, path):
    for name, field in schema.get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")
    for inner in filter(None, (schema.get("items"), schema.get("additionalProperties"))):
        yield from undescribed(inner, path)


def test_every_field_has_a_description():
    for definition in definitions():
        schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert not list(undescribed(schema, definition["spec"]["names"]["kind"]))


def test_get_and_describe_are_true_and_short_through_a_run(tenant, controller):
    def row():
        return tenant.kubectl("get", "mr", "--no-headers").split()[:-1]

    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until(run=1, candidate="v2")
    assert row()[3:7] == ["v1", "v2", "canary", "50%"]
    for verb in ("pause", "resume", "pause", "resume"):
        tenant.command(**{verb: {}})
        tenant.until(commands=None)
    tenant.command(promote={"run": 1, "reason": "a drill"})
    promoted = tenant.until(phase="Promoted")
    assert row()[:-1] == ["bot", tenant.condition("Ready"), "Promoted", "v2"]

    described = tenant.kubectl("describe", "mr/bot").partition("\nEvents:")[0]
    public, _, state = described.partition("\n  State:\n")
    assert len(state.splitlines()) < 1.2 * len(public.splitlines()), described
    journal = status_of(tenant.get(ROLLOUTS)).state.journal
    assert [entry.reason for entry in journal].count("Pause") == 2
    assert_released_router_accepts(promoted)
    promoted["state"]["packedJournal"] = "damaged"
    assert read_router_status(promoted).state.serving.name == "v2"
