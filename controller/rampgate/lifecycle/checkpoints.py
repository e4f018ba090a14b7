"""An edit that is undone at once leaves things as they were.

A file that is saved in two parts, or a release whose objects are applied one by one, names other
versions for a moment. Each edit takes effect, since it may be meant. But what it ends is kept in
a checkpoint, from which a run goes on with its salt, its stage and its evidence.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rampgate.lifecycle.availability import why_unavailable
from rampgate.lifecycle.phases import RUN_FIELDS, Cause, Obstacle, StatusUpdate
from rampgate.lifecycle.rejections import is_rejected
from rampgate.lifecycle.scaling import capacity, contenders
from rampgate.lifecycle.sizing import has_pods_for
from rampgate.lifecycle.snapshot import Snapshot, version_of
from rampgate.messages import lifecycle as messages
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Checkpoint, Run, State
from rampgate.spec.status import Status

UNDO_SECONDS = 60.0
MOST_CHECKPOINTS = 3


@contextmanager
def undoable(update: StatusUpdate, spec: str) -> Iterator[None]:
    """Around the following of a spec, of which this is the hash."""
    if spec in update.state.specs[-1:]:
        _undo(update, spec)
        yield
        return
    before, standing = _take(update), _standing(update)
    can_be_undone = before.specs and not update.state.returning
    _undo(update, spec)
    yield
    alike = before.specs if _standing(update) == standing else ()
    update.state = update.state.replace(specs=(*alike, spec)[-MOST_CHECKPOINTS:])
    if can_be_undone:
        _keep_if_needed(update, before)


def _standing(update: StatusUpdate) -> object:
    state = update.state
    return update.status.phase, state.serving.identity, state.run and state.run.id


def _take(update: StatusUpdate) -> Checkpoint:
    state = update.state
    return Checkpoint(
        time=update.now,
        specs=state.specs,
        declared=state.declared,
        serving=state.serving,
        run=state.run,
        bake=state.bake,
        rest=state.rest,
        promotion_warnings=state.promotion_warnings,
        shown=update.status.model_dump(mode="json", include=RUN_FIELDS, exclude_none=True),
    )


def _keep_if_needed(update: StatusUpdate, checkpoint: Checkpoint) -> None:
    """If the edit has ended what the earlier spec alone would not bring back."""
    state, run, serving = update.state, checkpoint.run, checkpoint.serving
    run_ended = run and run.entered_at is not None and not (state.run and state.run.id == run.id)
    promotion_ended = checkpoint.shown["phase"] == "Promoted" != update.status.phase
    # After a promotion or a rollback, spec.stable may not be the version that served.
    undeclared = serving.backend.identity() != checkpoint.declared
    if run_ended or promotion_ended or (undeclared and serving.identity != state.serving.identity):
        update.drop_checkpoints(*state.checkpoints[: 1 - MOST_CHECKPOINTS])
        update.state = update.state.replace(checkpoints=(*update.state.checkpoints, checkpoint))


def drop_void(update: StatusUpdate) -> None:
    """Those that are too old, and those that would bring back a rejected version."""
    for checkpoint in update.state.checkpoints:
        versions = (checkpoint.serving, *(contenders(checkpoint.run) if checkpoint.run else ()))
        if update.now - checkpoint.time > UNDO_SECONDS or any(map(update.is_rejected, versions)):
            update.drop_checkpoints(checkpoint)


def checkpoint_of(state: State, spec: str) -> Checkpoint | None:
    return next((each for each in state.checkpoints if spec in each.specs), None)


def _undo(update: StatusUpdate, spec: str) -> None:
    """Go back to the checkpoint of this spec, if there is one, once its versions can serve."""
    checkpoint = checkpoint_of(update.state, spec)
    if checkpoint is None:
        return
    if name := _lacking_pods(update, checkpoint):
        waiting = Cause(Reason.AWAITING_CAPACITY, messages.goes_on_when_ready(name))
        update.obstacle = update.obstacle or Obstacle(waiting)
        return
    update.give_way()
    update.restore(checkpoint)


def names_any_of(snapshot: Snapshot, state: State) -> bool:
    """Whether the spec has a version that the state knows. One that cannot be read may have."""
    if (rollout := snapshot.rollout) is None:
        return True
    known = {state.declared, *(version.backend.identity() for version in state.versions)}
    named = (version_of(each, rollout, snapshot) for each in rollout.backend_paths().values())
    return any(v.backend.identity() in known or is_rejected(state, v) for v in named)


def interrupted_run(status: Status, state: State) -> Run | None:
    """The last run, if an edit has ended it before its promotion and it may yet go on."""
    last = (each for each in state.checkpoints if each.shown["run"] == status.run)
    runs = (each.run for each in last if each.shown["phase"] != "Promoted")
    return None if state.run else next(runs, None)


def _lacking_pods(update: StatusUpdate, checkpoint: Checkpoint) -> str | None:
    """The name of a version that could not yet take its users back."""
    pods = update.snapshot.pods(checkpoint.serving.backend)
    if (pods and not pods.ready) or why_unavailable(update.snapshot, checkpoint.serving):
        return checkpoint.serving.name
    run = checkpoint.run
    if run and run.entered_at is not None:
        if not has_pods_for(update.snapshot, run.control, 1 - run.share):
            return run.control.name
        ready = capacity(update.snapshot, run)
        return run.candidate.name if not ready or ready < run.share - 1e-9 else None
    return None
