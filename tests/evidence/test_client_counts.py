"""When the counts of a rollout's routers say that its clients are failing."""

import random

import pytest

from rampgate.evidence.client_counts import ClientCounts, ClientHistory, with_batch


class Routers:
    def __init__(self):
        self.history, self.totals, self.now = ClientHistory(), {}, 0.0
        self.history.add({}, self.now)

    def after(self, seconds, router="a", **counts):
        """Whether clients are failing, once a batch has come."""
        self.now += seconds
        own = with_batch(self.totals.get(router, {}), {"v1": ClientCounts(**counts)})
        self.totals = self.totals | {router: own}
        self.history.add(self.totals, self.now)
        recent = self.history.recent(self.now).get("v1")
        return bool(recent and recent.is_failing())


def test_a_busy_service_is_seen_to_fail_and_to_recover_within_two_seconds():
    routers = Routers()
    assert not any(routers.after(0.5, answered=500) for _ in range(100))
    assert [routers.after(0.5, failed=500) for _ in range(4)] == [False, False, True, True]
    assert [routers.after(0.5, answered=500) for _ in range(3)] == [True, True, False]


def test_a_quiet_service_takes_ten_failures_whatever_came_before():
    routers = Routers()
    routers.after(10, "idle since", answered=100_000)
    assert [routers.after(60, failed=1) for _ in range(10)] == [False] * 9 + [True]
    assert routers.after(600)
    assert not routers.after(600)


def test_refusals_are_an_outage_only_when_there_is_next_to_nothing_else():
    routers = Routers()
    assert not any(routers.after(1, turned_away=80, answered=20) for _ in range(10))
    assert routers.after(10, turned_away=100)
    assert not Routers().after(1, turned_away=10)


def test_what_happened_before_the_first_reading_is_not_news():
    history = ClientHistory()
    history.add({"a": {"v1": ClientCounts(failed=1000)}}, 0)
    history.add({"a": {"v1": ClientCounts(failed=1000, answered=1)}}, 1)
    assert not history.recent(1)["v1"].is_failing()


@pytest.mark.parametrize("requests", [1, 10])
def test_a_few_percent_of_errors_is_never_an_outage(requests):
    routers, chance = Routers(), random.Random(1)
    for _ in range(2000):
        failed = sum(chance.random() < 0.05 for _ in range(requests))
        assert not routers.after(1, failed=failed, answered=requests - failed)
