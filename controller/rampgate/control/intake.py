"""Evidence on its way in. Every replica takes it, whether or not it leads."""

import asyncio
from collections.abc import Sequence

from rampgate.attribution.outcomes import Outcome, OutcomeCounts
from rampgate.control.loop import ControlLoop
from rampgate.evidence.batch import Batch, Receipt
from rampgate.spec.resources import Key
from rampgate.spec.state import CONTROL, State


async def receive_batch(
    loop: ControlLoop, key: Key, state: State, batch: Batch, correction: float
) -> Receipt:
    run = state.measured_run
    now = await loop.now()
    await asyncio.to_thread(loop.store.evidence.ingest, key, run, batch, now, correction)
    receipt = Receipt(pause=loop.pacer.pause_for(batch.boot, batch.matched, now))
    if run and run.id == batch.run:
        for extension in () if run.is_bake else loop.extensions:
            receipt.calls += await extension.receive(key, run, batch, now)
        if batch.cohorts or batch.answers:
            loop.request_look(key, urgent=_shows_harm(batch))
    receipt.time = loop.clock()
    return receipt


def _shows_harm(batch: Batch) -> bool:
    events = (event for part in batch.cohorts for event in (*part.bad_events, *part.abandoned))
    return any(event.arm > CONTROL for event in events)


async def receive_outcomes(
    loop: ControlLoop, key: Key, state: State, outcomes: Sequence[Outcome], now: float
) -> OutcomeCounts:
    """`now` is the time that was given to those which came with none."""
    add = loop.store.outcomes.add
    added = await asyncio.to_thread(add, key, state.key, state.run, outcomes, now)
    if state.run and added.stored:
        loop.request_look(key)
    return added
