"""A holdback and a bake through the real router and controller, as a person sees them."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.support.models import ModelServer, Reply
from tests.support.processes import eventually
from tests.support.standalone import Standalone
from tests.web.test_browser import command

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "20pp"}],
    "stages": [{"canary": {"percent": 50}}],
    "interval": "200ms",
}
USERS = itertools.count()


@pytest.fixture
def models():
    with ModelServer() as v1, ModelServer() as v2:
        yield v1, v2


def start(folder, policy, models):
    v1, v2 = ({"name": f"v{n}", "url": model.url} for n, model in enumerate(models, 1))
    return Standalone(folder, policy, {"stable": v1, "candidate": v2})


def serve_until(run, reached):
    """A fifth of the requests name no user, which is worth a warning."""

    def served():
        for _ in range(16):
            run.ask(next(USERS))
        for _ in range(4):
            run.client.post(f"{run.router}/predict", json={})
        status = run.status()
        assert reached(status), status
        return status

    return eventually(served, timeout=90)


def test_a_bake_and_a_shared_outage_are_on_the_overview_and_in_the_report(page, tmp_path, models):
    with start(tmp_path, POLICY, models) as run:
        [warning] = serve_until(run, lambda status: status["phase"] == "Promoted")["warnings"]
        page.goto(f"{run.admin}/rollouts/default/bot")
        expect(page.locator(".hero")).to_contain_text("Baking for about")
        expect(page.locator(".endings")).to_contain_text("succeeded, 0 failed, 0 abandoned")
        assert "Baking for about" in run.cli("status").stdout
        for model in models:
            model.answer = lambda request: Reply({}, 500)
        serve_until(run, lambda status: status["bake"].get("alert") == "SharedOutage")
        # Once the guardrails have had their time to act, the outage comes first.
        either = re.compile("is failing, as v1 did too|Clients' requests are failing")
        expect(page.locator(".hero h2")).to_contain_text(either)
        report = run.cli("report").stdout
    assert f"Warning: {warning[:15]}" in report
    assert "**At present** v2 serves everyone and is failing" in report
    assert "UTC: v2 serves again, since v1 failed just as much" in report


@pytest.mark.parametrize("by", ["button", "terminal"])
def test_a_person_ends_a_holdback(page, tmp_path, models, by):
    stages = [*POLICY["stages"], {"holdback": {"percent": 10, "duration": "7d"}}]
    with start(tmp_path, POLICY | {"stages": stages}, models) as run:
        assert "needs --force" in run.cli("promote", "--reason", "too early").stderr
        serve_until(run, lambda status: status["phase"] == "Promoted")
        page.goto(f"{run.admin}/rollouts/default/bot")
        if by == "button":
            command(page, "End holdback", "enough")
        else:
            assert "Ended the holdback" in run.cli("promote", "--reason", "enough").stdout
        expect(page.locator(".hero h2")).to_have_text("v2 was promoted and serves everyone")
        eventually(lambda: {run.ask(n).headers["x-rampgate-backend"] for n in range(80)} == {"v2"})
