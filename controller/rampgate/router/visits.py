"""A request that is evidence, followed from its start until each of its calls has ended.

A visit belongs to the run, the cohort and the share under which it began.
"""

from functools import partial

from msgspec import Struct

from rampgate.metrics.exchange import ArmResponse, Exchange, succeeded
from rampgate.router.call import BackendCall
from rampgate.router.http1.parse import field
from rampgate.router.recorder import Entry, RunRecorder
from rampgate.routing import BASELINE
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED

_PAIR_SHARE = 0.5
_DRAW_INTERVAL = 0.1


class ExchangeObserver(Struct, eq=False):
    recorder: RunRecorder
    cohort: str
    unit: int
    unit_text: bytes
    time: float
    live: BackendCall

    arm: int = CONTROL
    """The live call's."""
    share: float | None = _PAIR_SHARE
    """None where no bad event is a strike."""
    copies: tuple[BackendCall, ...] = ()
    """The candidate's mirrored call, then stable's second one."""
    drawn: bool = False
    enrolled: bool = False
    early: frozenset[int] = frozenset()
    """The latency metrics that were counted before the end."""

    def calls(self) -> dict[int, BackendCall]:
        raise NotImplementedError

    def draw(self) -> None:
        """Have the answer kept if it is to be scored, or to be offered for capture."""
        recorder = self.recorder
        if recorder.reads_bodies:
            self.live.keeps = True
        elif self.arm != UNENROLLED:
            self.drawn = self.live.keeps = recorder.wants_sample(self.time, False)
            recorder.next_draw = 0 if self.drawn else self.time + _DRAW_INTERVAL

    def measure_baseline(self) -> None:
        """Count stable's answer once more, among all of stable's traffic."""
        live = self.live
        live.watchers += (
            SingleObserver(
                self.recorder, BASELINE, self.unit, self.unit_text, self.time, live, share=None
            ),
        )
        live.keeps |= self.recorder.reads_bodies

    def waiting(self, now: float) -> None:
        """Enrol the unit, and count a call as slow as soon as it is, so that a candidate that
        hangs neither skews the sample ratio nor hides until its timeout."""
        if not self.enrolled:
            self.enrolled = True
            self.recorder.enrol(self._entry(), self.calls())
        for index, threshold in self.recorder.thresholds.items():
            if index not in self.early and (values := self._slowness(index, threshold, now)):
                self.early |= {index}
                self.recorder.add_values(self._entry(), index, values)

    def _slowness(self, index: int, threshold: float, now: float) -> dict[int, float] | None:
        """Each arm's value, once one is slow and all are certain."""
        values, to_first_token = {}, index in self.recorder.first_token
        for arm, call in self.calls().items():
            late = ((call.finished or now) - call.started) * 1000 > threshold
            if late and not (to_first_token and call.reads) and not call.awaits_client():
                values[arm] = 1.0
            elif not late and call.finished and self._succeeded(call):
                values[arm] = 0.0
            else:
                return None
        return values if any(values.values()) else None

    def _succeeded(self, call: BackendCall) -> bool:
        broken = call.failure is not None
        return succeeded(call.status, broken, call.abandoned, self.recorder.failing)

    def _entry(self) -> Entry:
        return Entry(self.cohort, self.unit, self.time, self.share, self.early)

    def _settle(self) -> None:
        recorder, calls = self.recorder, self.calls()
        recorder.count_requests(self.cohort, calls)
        if recorder.reads_bodies:
            recorder.enrol(self._entry(), calls)
            self._score(calls)
            return
        recorder.add(self._entry(), recorder.without_bodies(calls))
        failed = not all(call.abandoned or self._succeeded(call) for call in calls.values())
        sampled = self.share is not None and self.arm != UNENROLLED
        if self.drawn or (failed and sampled and recorder.wants_sample(self.time, True)):
            recorder.scoring.submit(recorder.plan, self._scene(calls), recorder.add_sample)

    def _score(self, calls: dict[int, BackendCall]) -> None:
        recorder = self.recorder
        scored = partial(recorder.add_scored, self._entry(), recorder.without_bodies(calls))
        if not recorder.scoring.submit(recorder.plan, self._scene(calls), scored):
            recorder.outbox.lose(recorder.run)

    def _scene(self, calls: dict[int, BackendCall]) -> Exchange:
        request = self.live.request
        return Exchange(
            request.id.decode(),
            self.cohort,
            self.unit,
            self.time,
            request.target.decode(errors="replace"),
            request.body,
            [_side(arm, call) for arm, call in calls.items()],
            repeat=self.copies[1].exchange() if len(self.copies) > 1 else None,
            thresholds=self.recorder.thresholds,
            body_encoding=field(request.fields, "content-encoding"),
            unit_text=self.unit_text,
            capture=self.share is not None,
        )


class SingleObserver(ExchangeObserver):
    """One backend's answer to a unit."""

    def calls(self) -> dict[int, BackendCall]:
        return {self.arm: self.live}

    def ended(self, call: BackendCall) -> None:
        if self.drawn or not self.recorder.is_plain(call):
            self._settle()
        else:
            self.recorder.add_plain(self.cohort, self.unit, self.arm, self.time, call.seconds)


class PairObserver(ExchangeObserver):
    """Stable's answer to a unit, and the candidate's to a copy of the request."""

    def calls(self) -> dict[int, BackendCall]:
        return {CONTROL: self.live, CANDIDATE: self.copies[0]}

    def ended(self, call: BackendCall) -> None:
        recorder, live, mirror = self.recorder, self.live, self.copies[0]
        if not (live.finished and mirror.finished and self.copies[-1].finished):
            return
        if self.drawn or not (recorder.is_plain(live) and recorder.is_plain(mirror)):
            self._settle()
        else:
            recorder.add_plain(self.cohort, self.unit, CONTROL, self.time, live.seconds)
            recorder.add_plain(self.cohort, self.unit, CANDIDATE, self.time, mirror.seconds)


def _side(arm: int, call: BackendCall) -> ArmResponse:
    prices = call.target.backend.prices
    pair = (prices.input, prices.output) if prices else None
    return ArmResponse(arm, call.target.name, call.exchange(), pair)
