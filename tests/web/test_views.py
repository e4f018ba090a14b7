"""What the pages say of a status, with the decisions made by the real lifecycle."""

import contextlib
import math
import re
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampgate.control.access import SharedToken
from rampgate.control.loop import ControlLoop
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Evidence
from rampgate.lifecycle import steps
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.stages import Stage
from rampgate.spec.status import Commands, MetricStatus, Status
from rampgate.store.evidence import CohortTotals
from rampgate.store.store import Store
from rampgate.web.app import create_app
from rampgate.web.dashboard import metric_views, stage_views, summary
from rampgate.web.dashboard.metric_views import ChartPoint, ReferenceLine, chart
from rampgate.web.dependencies import AdminContext
from tests.support.models import ModelServer
from tests.support.processes import eventually, free_port
from tests.support.standalone import Standalone

POLICY = {"unit": {"header": "x-user-id"}, "stages": [{"canary": {"percent": 5, "duration": "1h"}}]}
STABLE, CANDIDATE = ({"name": name, "url": f"http://{name}"} for name in ("v1", "v2"))


def decided(status=None, commands=None, candidate=CANDIDATE, problem=None):
    status = (status or Status()).replace(commands=commands and Commands(**commands))
    rollout = RolloutSpec(policy="p", stable=STABLE, candidate=candidate)
    snapshot = Snapshot(Key("a", "b"), status, 1, "", rollout, PolicySpec(**POLICY), problem)
    update = steps.prepare(snapshot, 1000.0, "entropy")
    if update.state.run:
        steps.take_look(update, update.state.run, Evidence())
    return steps.finish(update)


@contextlib.asynccontextmanager
async def admin(database, **statuses):
    known = {Key("shop", name): status for name, status in statuses.items()}
    with contextlib.closing(Store(database)) as store:
        loop = ControlLoop(SimpleNamespace(keys=known.keys, status=known.get), store)
        app = create_app(AdminContext(loop, SharedToken(None), loopback_only=True))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            yield client


def every_state():
    running = decided()
    rolled_back = decided(running, {"rollback": {}})
    return {
        "idle": decided(candidate=None),
        "mended": decided(rolled_back, candidate=None),
        "promoted": decided(running, {"promote": {"run": 1, "reason": "x"}}),
        "running": running,
        "invalid": decided(problem="spec.policy: there is none"),
        "paused": decided(running, {"pause": {}}),
        "unseen": Status(),
        "rolled-back": rolled_back,
        "rolling-back": running.replace(commands=Commands(rollback={})),
    }


async def test_trouble_is_listed_first_and_every_state_has_its_pages(tmp_path):
    states = every_state()
    async with admin(f"sqlite:///{tmp_path}/db", **states) as client:
        groups = (await client.get("/")).text.split('<ul class="card rows">')[1:]
        assert [re.findall(r'data-key="shop/([\w-]+)"', group) for group in groups] == [
            ["rolling-back", "rolled-back", "invalid", "paused", "unseen"],
            ["promoted", "running"],
            ["idle", "mended"],
        ]
        for name in states:
            for tab in ("", "/history", "/plan", "/preflight", "/answers", "/review"):
                assert (await client.get(f"/rollouts/shop/{name}{tab}")).is_success, (name, tab)
        missing = await client.get("/rollouts/shop/idle?run=7", headers={"accept": "text/html"})
        assert (missing.status_code, "<p>shop/idle has had no run 7." in missing.text) == (
            404,
            True,
        )


def test_each_state_offers_the_commands_that_would_change_it():
    states = every_state() | {"vetoed": decided(decided(), {"veto": {}})}
    labels = {name: [b.label for b in summary.buttons(status)] for name, status in states.items()}
    assert {name: offered for name, offered in labels.items() if offered} == {
        "running": ["Roll back", "Pause", "Veto"],
        "paused": ["Roll back", "Resume", "Veto"],
        "vetoed": ["Roll back", "Pause", "Lift veto"],
        "promoted": ["Roll back"],
        "rolled-back": ["Retry"],
    }
    assert summary.buttons(states["vetoed"])[-1].fields == {"run": 1, "lift": True}


def test_every_kind_of_stage_has_a_purpose():
    assert stage_views.PURPOSES.keys() == set(Stage.choices)


def test_a_bandits_arm_that_a_guardrail_took_out_says_so():
    status = decided()
    run = status.state.run
    challenger = run.candidate.replace(identity="another")
    run = run.replace(challengers=(challenger,), removed=(challenger.identity,))
    sums = CohortSums.empty(run.plan)
    sums.enrolled = {1: 30, 2: 10}
    bar = stage_views.bandit_arms(status, run, 0, CohortTotals(sums, {}))
    assert [section.percent for section in bar.sections] == [75, 25]
    assert ["taken out by a guardrail" in s.detail for s in bar.sections] == [False, True]


async def test_with_the_database_down_the_overview_can_still_roll_back():
    async with admin(f"postgresql://127.0.0.1:{free_port()}/none", bot=decided()) as client:
        page = (await client.get("/rollouts/shop/bot")).text
        assert "v2 serves 5% of users" in page and 'data-command="rollback"' in page
        assert "The database does not answer" in page
        assert (await client.get("/v1/rollouts/shop/bot/report")).status_code == 503


@pytest.mark.parametrize(
    ("verdict", "better", "explanation"),
    [
        ("undecided", "higher", "from 2 pp worse to 4 pp better."),
        ("undecided", "lower", "from 4 pp worse to 2 pp better."),
        ("clear", "higher", "At worst the candidate is 2 pp worse; up to 5 pp worse is allowed."),
        ("clear", "lower", "At worst the candidate is 4 pp worse; up to 5 pp worse is allowed."),
    ],
)  # fmt: skip
def test_better_and_worse_follow_the_metrics_direction(verdict, better, explanation):
    figures = {"difference": 0.01, "interval": (-0.02, 0.04), "margin": 0.05}
    metric = MetricStatus(name="m", role="guardrail", verdict=verdict, better=better, **figures)
    [view] = metric_views.of_run(Status(metrics=(metric,)), None, [], ended=False)
    assert view.explanation.replace("\xa0", " ").endswith(explanation)


amounts = st.floats(-1e15, 1e15)


@given(st.lists(st.tuples(st.none() | amounts, st.floats(0, 1e15)), min_size=1), amounts)
def test_a_chart_always_shows_the_latest_value_and_the_margin(looks, margin):
    points = [
        ChartPoint(time, "canary", value, None if value is None else (value - reach, value + reach))
        for time, (value, reach) in enumerate(looks)
    ]
    drawn = chart(points, [ReferenceLine(margin, "margin", 1)], 100, " pp")
    if all(value is None for value, _ in looks):
        assert drawn is None
        return
    assert all(0 <= place <= 100 for place in (*drawn.last, *(m.at for m in drawn.references)))
    assert 1 <= len(drawn.ticks) <= 6
    assert all(math.isfinite(float(n)) for n in re.split("[MZ, ]+", drawn.band + drawn.line) if n)


def test_reports_keep_a_null_result_an_override_and_what_came_after(tmp_path):
    brief = POLICY | {"stages": [{"canary": {"percent": 5}}], "deadline": "1s", "interval": "200ms"}
    with ModelServer() as model:
        v1, v2, v3 = ({"name": f"v{n}", "url": f"{model.url}/v{n}"} for n in (1, 2, 3))
        with Standalone(
            tmp_path, brief | {"hypothesis": "It helps."}, {"stable": v1, "candidate": v2}
        ) as run:
            plan = run.until(phase="Stopped")["planHash"]
            run.edit(POLICY, candidate=v3)
            run.until(run=2)
            assert "not final" in eventually(lambda: run.cli("report").stdout)
            promote = {"promote": {"run": 2, "reason": "launch day", "by": "owner"}}
            run.client.post(f"{run.api}/commands", json=promote)
            run.until(phase="Promoted")
            run.client.post(f"{run.api}/commands", json={"rollback": {"reason": "INC-42"}})
            run.until(phase="RolledBack")
            null, forced = (run.cli("report", "--run", number).stdout for number in (1, 2))
    assert all(
        text in null for text in ("run 1: Stopped", "v2 was not promoted", "It helps.", plan)
    )
    assert "Nobody overruled" in null and "v3" not in null
    assert "run 2: Rolled back" in forced and "At the verdict: Promoted v3" in forced
    assert re.search(r"Afterwards.*from v3 to v1.*INC-42", forced)
    assert "override by owner: launch day" in forced.split("## Overrides")[1].split("## History")[0]
