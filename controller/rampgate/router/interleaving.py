"""A live call whose answer waits, briefly, to be merged with the candidate's."""

import asyncio

from rampgate.evidence.batch import Impression
from rampgate.responses.interleave import merge_rankings
from rampgate.router import limits
from rampgate.router.call import BackendCall
from rampgate.router.http1.parse import OF_THE_BODY, Response, without
from rampgate.router.relay import LiveCall
from rampgate.router.visits import PairObserver
from rampgate.spec.stages import InterleaveStage


class InterleavedCall(LiveCall):
    visit: PairObserver | None = None
    stage: InterleaveStage | None = None
    rival: BackendCall | None = None
    held: bytearray | None = None
    """Stable's body as it was framed. None once it is being passed on as it comes."""
    timer: asyncio.TimerHandle | None = None

    def prepare(self, visit: PairObserver) -> None:
        self.visit, self.stage = visit, visit.recorder.run_now.current.interleave
        self.keeps = True

    def race(self, rival: BackendCall) -> None:
        if not self.status:
            self.rival, self.held = rival, bytearray()
            rival.watchers += (self,)

    def receive(self, answer: Response | None, content: bytes, raw: bytes) -> None:
        if self.held is None:
            LiveCall.receive(self, answer, content, raw)
            return
        BackendCall.receive(self, answer, content, raw)
        self.held += content if self.request.legacy else raw
        clipped = self.transcript is not None and self.transcript.clipped
        if self.status != 200 or clipped or len(self.held) > limits.ANSWER:
            self._release()

    def _release(self) -> None:
        """Give up merging, and send what stable has said so far."""
        held, self.held = self.held, None
        if held is not None and self.answer:
            self.pass_on(self.answer, bytes(held), bytes(held))

    def conclude(self) -> None:
        if self.held is None or self.failure or self.abandoned or not (self.rival and self.stage):
            self._release()
            LiveCall.conclude(self)
        elif self.rival.finished:
            self._merge()
        else:
            self.timer = asyncio.get_running_loop().call_later(self.stage.wait, self._merge)

    def waiting(self, now: float) -> None:
        pass

    def ended(self, call: BackendCall) -> None:
        if self.timer:
            self.timer.cancel()
            self._merge()

    def _merge(self) -> None:
        visit, stage, rival, answer = self.visit, self.stage, self.rival, self.answer
        self.timer = self.visit = self.rival = None
        if self.client.relay is not self or not (visit and stage and rival and answer):
            return
        name = self.request.id.decode()
        if merged := rival.finished and merge_rankings(
            stage, self.exchange(), rival.exchange(), name
        ):
            head = without(answer.head, OF_THE_BODY)
            self.pass_on(Response(200, head, len(merged.body), True), merged.body, merged.body)
            visit.recorder.add_impression(
                Impression(name, visit.cohort, visit.unit, visit.time, merged.teams)
            )
        else:
            self._release()
        LiveCall.conclude(self)
