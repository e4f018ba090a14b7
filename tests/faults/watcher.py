"""Watches the status from outside, and the machine on which it all runs."""

import contextlib
import json
import time

from rampgate.errors import UserError
from rampgate.routing import routing_of
from tests.faults.observations import StatusSample
from tests.faults.workers import Workers
from tests.support.processes import eventually


class StatusWatcher(Workers):
    """Reads the status five times a second, over a link that is never cut."""

    def __init__(self, installation, seen):
        self._installation = installation
        self._seen = seen
        self._serial = 0
        super().__init__([self._sample], 0.2)

    def _sample(self):
        with contextlib.suppress(UserError):
            asked = time.time()
            status = self._installation.status()
            # One that the scenario has put back from a backup is no decision of Rampgate's.
            if status.state and status.state.serial >= self._serial:
                self._serial = status.state.serial
                self._seen.samples.append(_sample_of(status, asked))
                self._seen.texts["status"].add(json.dumps(status.dump()))


def is_ready(status):
    return _ready_condition(status).status == "True"


def _ready_condition(status):
    return next(condition for condition in status.conditions if condition.type == "Ready")


def _sample_of(status, asked):
    routing = routing_of(status)
    sample = StatusSample(
        asked,
        time.time(),
        status.phase,
        status.message,
        routing.revision,
        status.run,
        paused=status.state.holds.paused,
        vetoed=status.state.holds.veto is not None,
        won=any(metric.verdict == "won" for metric in status.metrics),
        warnings=status.warnings,
        ready=is_ready(status),
        ready_message=_ready_condition(status).message,
        outage=status.outage and str(status.outage.reason),
        journal=status.state.journal,
        results=status.results or (),
    )
    if not (routing.run and (run := status.state.run)):
        return sample
    return sample._replace(
        run_id=run.id,
        stage=run.stage if run.entered_at else None,
        duration=run.current.step.duration,
        hypothesis=run.plan.hypothesis,
        won=sample.won or run.won,
    )


class StallMeter(Workers):
    """How late a thread that only sleeps is woken, which tells a busy machine from a fault."""

    def __init__(self):
        self.longest = 0.0
        super().__init__([self._sleep], 0)

    def _sleep(self):
        due = time.monotonic() + 0.05
        time.sleep(0.05)
        self.longest = max(self.longest, time.monotonic() - due)


def measure_until(measure, is_right, timeout=45):
    """The first measurement that is right, or else the last, for a check to find fault with."""
    deadline = time.monotonic() + timeout
    while not is_right(measured := eventually(lambda: [measure()])[0]):
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
    return measured
