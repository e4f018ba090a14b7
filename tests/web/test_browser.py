"""The pages in Chromium, against `rampgate run`."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.markup_bot import AS_SHOWN, HOSTILE, bot, chat
from tests.support.models import ModelServer, Reply
from tests.support.processes import RAMPGATE, Process, eventually
from tests.support.standalone import Standalone

TOKEN = "correct-horse-battery"
TABS = ("", "/preflight", "/answers", "/review", "/plan", "/history")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with bot(tmp_path_factory.mktemp("bot"), {"RAMPGATE_TOKEN": TOKEN}) as run:
        run.page = f"{run.admin}/rollouts/default/bot"
        yield run


def sign_in(page, url):
    page.goto(url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").wait_for()


def command(page, label, reason=""):
    page.locator("main").get_by_role("button", name=label).focus()
    page.keyboard.press("Enter")
    page.get_by_label("Reason").fill(reason)
    page.get_by_label("Your name").fill("on-call")
    page.keyboard.press("Enter")


def test_a_run_is_watched_and_rolled_back_without_a_reload(page, tmp_path):
    policy = {
        "unit": {"header": "x-user-id"},
        "guardrails": [{"name": "errors", "errors": {}, "margin": "20pp"}],
        "stages": [
            {"shadow": {"percent": 100}},
            {"approval": {}},
            {"canary": {"percent": 50, "duration": "1h"}},
        ],
        "interval": "200ms",
    }
    with ModelServer() as v1, ModelServer() as v2:
        rollout = {
            "stable": {"name": "v1", "url": v1.url},
            "candidate": {"name": "v2", "url": v2.url},
        }
        with Standalone(tmp_path, policy, rollout) as run:
            page.goto(run.admin)
            page.get_by_role("link", name="bot").click()
            headline = page.locator(".hero h2")
            expect(headline).to_have_text("v2 is being tested in shadow; no user sees it")
            eventually(lambda: chat(run, 40) and run.status()["reason"] == "AwaitingApproval")
            command(page, "Approve")
            expect(headline).to_have_text("v2 serves 50% of users")
            eventually(lambda: chat(run, 40) == {"v1", "v2"})
            expect(page.locator(".legend")).to_contain_text("v2 50%")
            expect(page.locator(".chart .line")).to_have_attribute("d", re.compile(r"M[\d.]+,"))

            page.get_by_role("button", name="Roll back").focus()
            units = page.locator(".figures").inner_text()
            chat(run, 40)
            expect(page.locator(".figures")).not_to_have_text(units, use_inner_text=True)
            expect(page.get_by_role("button", name="Roll back")).to_be_focused()

            command(page, "Roll back", "INC-42")
            expect(headline).to_have_text("v2 was rolled back; v1 serves everyone")
            expect(page.locator(".timeline")).to_contain_text("Rollback by on-call: INC-42.")
            assert chat(run, 40) == {"v1"}

            command(page, "Retry")
            expect(page.locator(".hero")).to_contain_text("Run 2")
            page.get_by_role("link", name="History", exact=True).click()
            page.get_by_role("link", name="run 1, against v1").click()
            expect(headline).to_have_text("v2 was rolled back")
            expect(page.locator("main button")).to_have_count(0)
            page.goto(run.admin)
        expect(page.get_by_role("alert")).to_contain_text("Not updated since")


def test_a_dialog_that_things_have_overtaken_stays_open_and_says_so(page, tmp_path):
    stages = [{"approval": {}}, {"canary": {"percent": 50, "duration": "1h"}}]
    policy = {"unit": {"header": "x-user-id"}, "stages": stages, "interval": "200ms"}
    backends = {
        name: {"name": name, "url": f"http://127.0.0.1:{name[1]}"} for name in ("v1", "v2", "v3")
    }
    with Standalone(
        tmp_path, policy, {"stable": backends["v1"], "candidate": backends["v2"]}
    ) as run:
        page.goto(f"{run.admin}/rollouts/default/bot")
        for label, pushed, number in [("Roll back", "v3", 2), ("Approve", "v2", 3)]:
            expect(page.locator(".hero")).to_contain_text(f"Run {number - 1}")
            page.locator("main").get_by_role("button", name=label).click()
            run.edit(candidate=backends[pushed] | {"path": "/new"})
            run.until(run=number, reason="AwaitingApproval")
            page.locator("#confirmed").click()
            expect(page.locator("#confirm-problem")).to_contain_text(f"this is run {number}")
            run.until(run=number, reason="AwaitingApproval")
            page.get_by_role("button", name="Cancel").click()


def test_one_key_grades_a_response(page, run):
    sign_in(page, f"{run.page}/review")
    labels = {}
    for key in "yn":
        item = page.locator(".review").get_attribute("data-key")
        assert "v2" not in page.locator(".review").inner_text()
        page.keyboard.press(key)
        expect(page.get_by_role("status")).to_contain_text(
            f"You said {'yes' if key == 'y' else 'no'}"
        )
        expect(page.locator(".review")).not_to_have_attribute("data-key", item)
        labels[item] = key == "y"
    stored = run.client.get(f"{run.api}/review?kind=labelled").json()
    assert {item["id"]: item["label"] for item in stored} == labels
    assert {item["unsure"] for item in stored} == {True, False}
    page.goto(run.page)
    expect(page.locator(".judge")).to_contain_text("on 0% (0% to 79%) of 1 label")


def test_markup_and_escapes_stay_text_on_every_page(page, run, tmp_path):
    sign_in(page, run.page)
    command(page, "Veto", HOSTILE)
    expect(page.locator(".message code")).to_have_text("rampgate veto --lift")
    file = tmp_path / "report.html"
    assert run.cli("report", "--file", file).returncode == 0
    for url in (run.admin, *(run.page + tab for tab in TABS), file.as_uri()):
        page.goto(url)
        text = page.locator("main").text_content()
        assert AS_SHOWN in text and "\x1b" not in text, url
        assert page.locator("main img, main a[href*='//x']").count() == 0, url
    assert page.locator(".card").first.evaluate("e => getComputedStyle(e).borderRadius") == "12px"
    assert page.locator("script, link, [src], [href]").count() == 0

    markdown = run.cli("report").stdout
    prose = markdown.partition("## The frozen plan")[0]
    assert "\x1b" not in markdown and "onerror" in prose
    assert not re.search(r"(?<!\\)[<\[]", prose)
    assert "Perhaps" not in markdown + file.read_text()


def test_every_page_fits_a_phone(page, run):
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, run.page)
    expect(page.get_by_role("button", name="Roll back")).to_be_in_viewport()
    for url in (run.admin, *(run.page + tab for tab in TABS), f"{run.api}/report"):
        assert page.goto(url).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, url


def test_signing_in_leads_to_the_page_that_was_asked_for(page, run):
    assert page.goto(f"{run.page}/plan?run=1").status == 401
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    page.get_by_label("Token").fill(f" {TOKEN} ")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{run.page}/plan?run=1")
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert TOKEN not in run.process.output


@pytest.mark.parametrize("then", ["//localhost/", "http://localhost/", "/\\localhost"])
def test_signing_in_never_leads_to_another_site(run, then):
    answer = httpx.post(f"{run.admin}/sign-in", params={"then": then}, data={"token": TOKEN})
    assert str(answer.next_request.url).startswith(f"{run.admin}/")


@pytest.fixture
def proxy(run):
    command = (RAMPGATE, "dashboard", "bot", "--no-browser", "--server", run.admin)
    with Process(*command, env={"RAMPGATE_TOKEN": TOKEN}) as process:
        yield eventually(lambda: re.search(r"http://\S+", process.output)[0])


def test_the_proxy_serves_only_the_browser_that_brought_its_key(page, run, proxy):
    page.goto(proxy)
    command(page, "Pause", "through the proxy")
    expect(page.locator(".timeline")).to_contain_text("Pause by on-call: through the proxy.")
    origin = proxy.partition("/enter")[0]
    for url in (page.url, f"{origin}/v1/rollouts", f"{origin}/enter?key=guess", f"{origin}/"):
        assert httpx.get(url).status_code == 403
    with ModelServer() as neighbour:
        page.goto(neighbour.url)
    assert not any("cookie" in request.headers for request in neighbour.received)


def test_another_site_can_neither_command_nor_frame(browser, run, proxy):
    """The other site is another port of this host, to which even SameSite cookies are sent."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(proxy)
        proxied = page.url.partition("/rollouts/")[0]
        sign_in(page, run.page)
        with ModelServer(lambda request: Reply(b"<body></body>", content_type="text/html")) as site:
            for base in (run.admin, proxied):
                page.goto(site.url)
                page.set_content(f'<iframe src="{base}/"></iframe>')
                assert page.frames[1].url.startswith("chrome-error:")
                commands = f"{base}/v1/rollouts/default/bot/commands"
                page.set_content(
                    f'<form method=post enctype=text/plain action="{commands}">'
                    """<input name='{"rollback": {"reason": "' value='"}}'><button>Go</button>"""
                )
                with page.expect_response("**/commands") as answered:
                    page.get_by_role("button").click()
                assert answered.value.status == 403
                expect(page.locator("body")).to_contain_text("another site")
    assert run.status()["phase"] != "RolledBack"
