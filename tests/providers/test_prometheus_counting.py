"""What looks are told, from a real Prometheus whose targets misbehave."""

import asyncio
import itertools
import time

import pytest

from rampgate.evidence.look_context import Evidence
from rampgate.providers.poller import ProviderPoller
from rampgate.spec.config import Config
from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.support.decisions import decided
from tests.support.prometheus import Exporter, Prometheus
from tests.support.provider_runs import counters, run_of, threshold

KEY = Key("shop", "bot")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def pods():
    with Exporter() as one, Exporter() as two:
        yield one, two


@pytest.fixture(scope="module")
def prometheus(pods, tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), *(pod.url for pod in pods)) as server:
        yield server


class PolledRun:
    """A run at 50% whose metric has a name of its own, and one controller's view of it."""

    def __init__(self, prometheus, pods, store):
        self.prometheus, self.pods, self.store = prometheus, pods, store
        self.name = f"requests{next(_numbers)}_total"
        self.controllers = []
        self.poller = self.controller()

    def controller(self, **settings):
        server = self.prometheus.settings(delay="0s", **settings)
        self.controllers.append(ProviderPoller(Config(prometheus={"default": server}), self.store))
        return self.controllers[-1]

    def series(self, version, code=200):
        return f'{self.name}{{service="bot-{version}",code="{code}"}}'

    def begin(self, metric=None, history=1000):
        for pod in self.pods:
            pod.add({self.series("v1"): history, self.series("v2"): history})
        self.run = run_of(metric or counters(self.name), time.time())
        self.store.runs.open(KEY, 1, self.run)
        self.scraped()

    def scraped(self):
        for pod in self.pods:
            pod.scraped(2)

    def serve(self, pod=0, **requests):
        """Such as v1=(good, failed)."""
        for version, counts in requests.items():
            by_code = zip((200, 500), counts, strict=True)
            self.pods[pod].add({self.series(version, code): n for code, n in by_code if n})

    async def evidence(self, poller=None):
        poller = poller or self.poller
        await poller.poll(KEY, self.run, 0, time.time())
        return await poller.gather(KEY, self.run, Evidence(), time.time())

    async def until(self, condition, poller=None):
        async with asyncio.timeout(40):
            while not condition(evidence := await self.evidence(poller)):
                print(evidence.counters, evidence.query_results)
                await asyncio.sleep(0.2)
        return evidence

    async def counts(self, control, candidate, poller=None):
        """Waits for these counts, and sees that reading on adds nothing."""

        def exact(evidence):
            found = evidence.counters["errors"]
            last = found.strata[-1] if found.strata and not found.problem else None
            return last and (last.control, last.candidate) == (control, candidate)

        await self.until(exact, poller)
        self.scraped()
        return self.look(await self.until(exact, poller))

    async def hold(self, cause):
        seen = self.look(await self.until(lambda found: cause in self.look(found).message))
        assert (seen.decision, seen.reason) == ("hold", "QueryFailed")

    def look(self, evidence):
        return decided(self.run, evidence, time.time())


@pytest.fixture
async def polled(prometheus, pods, tmp_path):
    store = Store(f"sqlite:///{tmp_path}/db")
    polled = PolledRun(prometheus, pods, store)
    yield polled
    for poller in polled.controllers:
        await poller.close()
    for pod in pods:
        pod.series, pod.down = {}, False
    store.close()


async def test_several_series_are_added_up_and_their_history_is_not_counted(polled):
    polled.begin()
    polled.serve(0, v1=(400, 3), v2=(300, 2))
    polled.serve(1, v1=(100, 1), v2=(200, 0))
    assert (await polled.counts((4, 504), (2, 502))).decision == "promote"


async def test_a_reset_between_two_polls_loses_nothing(polled):
    polled.begin()
    polled.serve(v1=(500, 2), v2=(500, 2))
    polled.scraped()
    polled.pods[0].series = {
        polled.series("v1"): 40,
        polled.series("v2"): 30,
        polled.series("v2", 500): 3,  # Above its value before the restart.
    }
    polled.scraped()
    polled.serve(v1=(0, 4))
    assert (await polled.counts((6, 546), (5, 535))).decision == "promote"


async def test_a_pod_that_goes_keeps_its_counts(polled):
    polled.begin()
    polled.serve(1, v1=(200, 0), v2=(100, 100))
    polled.scraped()
    polled.pods[1].down = True
    polled.serve(0, v1=(10, 0), v2=(10, 0))
    assert (await polled.counts((0, 210), (100, 210))).decision == "rollback"


async def test_two_leaders_and_a_restart_count_each_request_once(polled):
    polled.begin()
    rival = polled.controller()
    for _ in range(4):
        polled.serve(v1=(50, 1), v2=(50, 2))
        polled.pods[0].scraped(1)
        await asyncio.gather(polled.evidence(), polled.evidence(rival))
    polled.serve(v1=(100, 0), v2=(100, 0))
    await polled.counts((4, 304), (8, 308), polled.controller())


async def test_nan_holds_and_then_the_count_is_right(polled):
    polled.begin()
    polled.serve(v1=(500, 1), v2=(500, 1))
    await polled.counts((1, 501), (1, 501))
    polled.pods[0].series |= {polled.series("v2"): "NaN"}
    await polled.hold("reads NaN")
    polled.pods[0].series |= {polled.series("v2"): 1600}
    await polled.counts((1, 501), (1, 601))


async def test_a_selector_that_matches_nothing_holds(polled):
    polled.begin(counters("no_such_total"))
    await polled.hold('no_such_total{service="bot-v1"} matches no series')


async def test_a_misspelt_error_counter_is_not_taken_for_no_errors(polled):
    metric = counters(polled.name)
    metric["prometheus"]["events"] = metric["prometheus"]["events"].replace("code", "status")
    polled.begin(metric)
    polled.serve(v1=(500, 0), v2=(100, 400))
    await polled.hold('status!=""')


async def test_a_misspelt_label_value_hides_no_failures_and_holds_no_sound_candidate(polled):
    metric = counters(polled.name)
    metric["prometheus"]["events"] = f'{polled.name}{{service="{{{{service}}}}",code="5xx"}}'
    polled.begin(metric)
    polled.serve(v1=(500, 20), v2=(500, 25))
    assert (await polled.counts((0, 520), (0, 525))).decision == "promote"
    polled.serve(v1=(500, 0), v2=(100, 400))
    await polled.hold('14% of the candidate\'s requests have code="500", against 1%')


async def test_selectors_that_overlap_hold(polled):
    metric = counters(polled.name)
    metric["prometheus"]["total"] = f'{polled.name}{{service=~"{{{{service}}}}|bot-v2"}}'
    polled.begin(metric)
    await polled.hold("series in common")


@pytest.mark.slow
async def test_an_outage_holds_and_its_requests_are_counted_afterwards(polled):
    polled.begin()
    polled.serve(v1=(500, 1), v2=(500, 1))
    assert (await polled.counts((1, 501), (1, 501))).decision == "promote"
    polled.prometheus.stop()
    try:
        await polled.hold("Prometheus default cannot be reached")
        polled.serve(v1=(100, 1), v2=(100, 2))
    finally:
        polled.prometheus.start()
    assert (await polled.counts((2, 602), (3, 603))).decision == "promote"


@pytest.mark.parametrize(
    ("query", "decision", "words"),
    [
        ("vector(0.5)", "promote", "Promoted v2"),
        ("0.5", "promote", "Promoted v2"),
        ('count(NAME{service="{{service}}"})', "rollback", "read 2, above its max of 1"),
        ("vector(0) / vector(0)", "hold", "gave nan"),
        ("vector(1) / vector(0)", "hold", "gave inf"),
        ("no_such_metric", "hold", "gave no data"),
        ("up", "hold", "2 series"),
        ("up[1m]", "hold", "a range of values"),
        ('"text"', "hold", "gave text"),
        ("sum(", "hold", "parse error"),
    ],
)
async def test_a_threshold_gives_a_value_no_data_or_an_error(polled, query, decision, words):
    polled.run = run_of(threshold(query.replace("NAME", polled.name)), time.time())
    if "NAME" in query:
        polled.begin(threshold(query.replace("NAME", polled.name)))
    seen = polled.look(await polled.evidence())
    assert (seen.decision, words in seen.message) == (decision, True), seen.message


@pytest.mark.parametrize("operator", ["=", "=~"])
@pytest.mark.parametrize("quote", ['"', "'", "`"])
async def test_a_name_matches_only_itself(polled, operator, quote):
    polled.pods[0].add({f'{polled.name}{{model="{n}"}}': 1 for n in ("gpt 4.1+x", "gpt 4511x")})
    polled.pods[0].scraped(2)
    query = f"count({polled.name}{{model{operator}{quote}{{{{ name }}}}{quote}, model=~'.*[+].*'}})"
    polled.run = run_of(threshold(query), time.time(), candidate="gpt 4.1+x")
    await polled.until(lambda evidence: evidence.query_results["load"].value == 1)
