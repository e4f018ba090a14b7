"""An outage is the first thing on every screen, and reaches notifiers."""

import pytest

from rampgate.notify.extension import NotifyExtension
from rampgate.spec.resources import Key
from rampgate.web.dashboard import summary
from rampgate.web.telemetry import Telemetry
from tests.notify.test_bake_alerts import chat, paged, told
from tests.support.bakes import baked
from tests.support.lifecycle import deployed
from tests.support.outages import WatchedRollout, promoted
from tests.web.test_bake_screens import terminal
from tests.web.test_views import admin


@pytest.fixture
def failing():
    """In a run, in which stable fails every request."""
    watched = WatchedRollout(candidate=deployed("v2")).up("v1", "v2")
    watched.wait(2)
    watched.answers("v1", failed=100)
    watched.wait(4)
    return watched


async def test_it_comes_first(failing, tmp_path):
    status = failing.status
    assert terminal(status).startswith("Clients' requests are failing: v1 gave a 5xx")
    assert terminal(status).count("v1 gave a 5xx") == 1
    async with admin(f"sqlite:///{tmp_path}/db", also=baked(1).status, bot=status) as client:
        listed = (await client.get("/")).text
        overview = (await client.get("/rollouts/shop/bot")).text
    assert listed.index(">Clients failing<") < listed.index(">Returned<")
    assert (
        ">Clients failing<" in overview and ">Progressing<" not in overview.split("</section>")[0]
    )
    assert "v1, which cannot serve: it is failing" in summary.buttons(status)[0].effect
    families = Telemetry(NotifyExtension({}, None)).details({Key("a", "b"): status})
    samples = next(each.samples for each in families if each.name == "rampgate_rollout_outage")
    assert [each.labels["reason"] for each in samples if each.value] == ["ClientsFailing"]


def test_it_is_an_incident_of_its_own_which_only_its_end_resolves(failing):
    stage, alert = told(failing, failing.history[-2]), told(failing)
    assert (paged(alert)["payload"]["severity"], alert.remedy) == ("critical", None)
    assert paged(alert)["dedup_key"] != stage.incident
    failing.answers("v1", answered=100)
    failing.wait(7)
    end = told(failing)
    assert (paged(end)["event_action"], end.incident) == ("resolve", alert.incident)
    assert "The outage is over" in chat(end)


def test_status_says_whether_the_rollback_target_could_serve():
    watched = promoted("v2")
    assert "A rollback would go to v1, which has no known fault" in terminal(watched.status)
    watched.delete("v1")
    assert terminal(watched.look()).count("v1, which cannot serve: Deployment v1 does not") == 1
