"""What a fault run saw from outside, for the checks to go through afterwards."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rampgate.errors import UserError
from rampgate.routing import routing_of
from rampgate.spec.status import Status
from tests.faults.load import Workers
from tests.support.processes import eventually


class StatusSample(NamedTuple):
    asked: float
    answered: float
    status: Status


class RoutingChange(NamedTuple):
    """Traffic was told to move at some moment between these two."""

    after: float
    before: float


class StatusWatcher(Workers):
    """Reads the status five times a second, over a link that is never cut."""

    def __init__(self, installation):
        self.samples = []
        self._installation = installation
        super().__init__([self._sample], 0.2)

    def _sample(self):
        with contextlib.suppress(UserError):
            asked = time.time()
            status = self._installation.status()
            if status.state:
                self.samples.append(StatusSample(asked, time.time(), status))

    def routing_changes(self):
        samples = self.samples[:]
        revisions = [routing_of(sample.status).revision for sample in samples]
        return [
            RoutingChange(samples[n - 1].asked, samples[n].answered)
            for n in range(1, len(samples))
            if revisions[n] != revisions[n - 1]
        ]


@dataclass
class CheckResults:
    """By the name of each check: what it measured, and where it failed."""

    figures: dict = field(default_factory=lambda: defaultdict(list))
    breaches: dict = field(default_factory=lambda: defaultdict(list))

    def record(self, name, kept, text):
        (self.figures if kept else self.breaches)[name].append(text)

    def none_of(self, name, wrong, among, text):
        """A check that had nothing to look at has failed too."""
        example = f", such as {wrong[0]}" if wrong else ""
        self.record(name, among and not wrong, f"{len(wrong)} of {len(among):,} {text}{example}")

    def lines(self, names):
        for name in names:
            state = "BROKEN" if self.breaches[name] else "kept" if self.figures[name] else "UNTRIED"
            yield f"{state:8}{name}"
            yield from (f"      ! {text}" for text in self.breaches[name])
            yield from (f"        {text}" for text in self.figures[name])

    def kept(self, names):
        return all(self.figures[name] and not self.breaches[name] for name in names)


def measure_until(measure, is_right, timeout=45):
    """The first measurement that is right, or else the last, for a check to find fault with."""
    deadline = time.monotonic() + timeout
    while not is_right(measured := eventually(lambda: [measure()])[0]):
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
    return measured
