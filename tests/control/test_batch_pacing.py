from rampgate.control.loop import BatchPacer
from rampgate.evidence.batch import SHIP_INTERVAL
from rampgate.evidence.heartbeats import SILENCE_SECONDS


def test_routers_are_slowed_only_while_they_are_many_or_busy():
    pace = BatchPacer()
    assert pace.pause_for("one", 10, now=1000) < SHIP_INTERVAL
    assert SHIP_INTERVAL < pace.pause_for("one", 5000, now=1001) < 1
    pauses = [pace.pause_for(f"other {number}", 1, now=1002) for number in range(5000)]
    assert 1 < pauses[-1] < SILENCE_SECONDS / 2
    assert pace.pause_for("one", 10, now=1100) < SHIP_INTERVAL
