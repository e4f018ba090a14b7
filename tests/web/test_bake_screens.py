"""Every screen says who serves during a bake, and what is wrong."""

import io
import re

import pytest
from rich.console import Console

from rampgate.cli.status_views import status_view
from rampgate.messages import tables
from rampgate.notify.extension import NotifyExtension
from rampgate.spec.resources import Key
from rampgate.spec.state import ArmStatus
from rampgate.spec.status import Status
from rampgate.web.dashboard import metric_views, stage_views, summary
from rampgate.web.telemetry import Telemetry
from tests.support.bakes import baked, every_bake
from tests.support.lifecycle import POLICY, ManagedRollout, backend
from tests.web.test_views import admin

SHOWN = {
    "baking": ("Baking", "v2", "Baking for about 30"),
    "returned": ("Returned", "v1", "v2 broke a guardrail; v1 serves everyone for now"),
    "shared": ("Shared outage", "v2", "v2 serves everyone and is failing, as v1 did too"),
    "breached": ("Bake breached", "v2", "v2 broke a guardrail, and still serves everyone"),
}


@pytest.fixture(scope="module")
def statuses():
    return {name: managed.status for name, managed in every_bake().items()}


def terminal(status):
    """From what the admin API gives, which has no state."""
    console = Console(file=io.StringIO(), width=200)
    console.print(status_view("bot", Status.model_validate(status.public())))
    return console.file.getvalue()


@pytest.mark.parametrize("name", SHOWN)
async def test_each_screen_says_who_serves_and_why(statuses, tmp_path, name):
    status, (label, serving, words) = statuses[name], SHOWN[name]
    assert f"serving {serving}," in terminal(status) and words in terminal(status)
    assert [(s.name, s.percent) for s in stage_views.traffic(status).sections] == [(serving, 100)]
    async with admin(f"sqlite:///{tmp_path}/db", bot=status) as client:
        overview = (await client.get("/rollouts/shop/bot")).text
    assert f">{label}<" in overview and words in overview
    families = Telemetry(NotifyExtension({}, None)).details({Key("a", "b"): status})
    series = {family.name: family.samples[0].value for family in families if family.samples}
    assert series["rampgate_rollout_bake_breached"] == (name != "baking")
    assert series["rampgate_rollout_bake_end_timestamp_seconds"] == status.bake.ends_at
    assert series["rampgate_rollout_candidate_share"] == (serving == "v2")


async def test_a_bake_in_trouble_is_listed_first(statuses, tmp_path):
    async with admin(f"sqlite:///{tmp_path}/db", **statuses) as client:
        trouble, under_way = (await client.get("/")).text.split('<ul class="card rows">')[1:]
    listed = re.findall(r'data-key="shop/(\w+)"', trouble)
    assert (set(listed[:3]), listed[3:]) == ({"returned", "shared", "breached"}, ["confirmed"])
    assert "shop/baking" in under_way and re.search(r"30.{1,4} left", under_way)


def test_a_bakes_rollback_is_not_put_down_to_the_stage_that_passed(statuses):
    status = statuses["confirmed"]
    stages = stage_views.of_run(status, None, ended=True) + stage_views.of_bake(status, 0)
    assert [stage.detail for stage in stages] == ["passed", "passed", "rolled back"]
    assert "✓ canary 50%  ✗ bake" in terminal(status)
    assert "Metrics at the promotion" in terminal(status)


def test_a_second_return_is_not_shown_as_the_outage_before_it():
    managed = baked(1, 1)
    managed.look(seconds=61)
    managed.serve_everyone(100, 1, 0)
    assert "Returning everyone to v1" in summary.latest_word(managed.look())


def test_errors_show_how_requests_ended_and_one_unit_is_singular():
    managed = ManagedRollout()
    managed.edit(candidate=backend("v2"))
    ended = {"succeeded": 1200, "failed": 3, "abandoned": 40, "unread": 1}
    metric = managed.look().metrics[0].replace(candidate=ArmStatus(units=1, endings=ended))
    text = terminal(managed.status.replace(metrics=(metric,)))
    assert "Candidate: 1,200 succeeded, 3 failed, 40 abandoned, 1 not read" in text
    assert tables.units(metric.candidate) == "1 unit" and "1 units" not in text


def test_a_breach_by_abandoned_requests_is_not_explained_by_the_failures(statuses):
    control, candidate = (
        ArmStatus(units=100, value=0, endings={"succeeded": 100 - gone, "abandoned": gone})
        for gone in (0, 60)
    )
    metric = statuses["baking"].metrics[0]
    metric = metric.replace(verdict="breached", interval=None, control=control, candidate=candidate)
    [view] = metric_views.of_run(Status(metrics=(metric,)), None, [], ended=True)
    assert "clients give up" in view.explanation


def test_a_metric_compared_by_unit_says_so():
    managed = ManagedRollout(POLICY | {"guardrails": [POLICY["guardrails"][0] | {"per": "unit"}]})
    status = managed.edit(candidate=backend("v2"))
    [view] = metric_views.of_run(status, status.state.run.plan, [], ended=False)
    assert view.meaning == "Share of users with a request that fails"
    assert "errors: by unit" in terminal(status)


def test_a_button_ends_a_holdback():
    stages = [*POLICY["stages"], {"holdback": {"percent": 5, "duration": "7d"}}]
    managed = ManagedRollout(POLICY | {"stages": stages})
    status = managed.promote(backend("v2"))
    _, button = summary.buttons(status)
    assert (button.label, managed.servers) == ("End holdback", {"v1", "v2"})
    managed.command(**{button.command: button.fields | {"reason": "enough"}})
    assert (managed.status.reason, managed.servers) == ("HoldbackEnded", {"v2"})
