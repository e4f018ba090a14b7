"""Keeps a rollout within what etcd takes of one object.

Each list in a status has a limit of its own, and `spec/packing.py` compresses the versions that
are not serving. Where large prompts have nothing in common even that is not enough, and the
oldest versions go.
"""

import json

from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.messages.lifecycle import version_forgotten
from rampgate.spec.reasons import Reason
from rampgate.spec.state import State

ETCD_BYTES = 1_572_864
RESERVED_BYTES = 131_072
"""For the metadata, and for the commands, history and numbers that come before the next version."""
ANNOTATION_BYTES = 262_144
"""The most that `kubectl apply` can add, with its copy of the spec."""


def make_room(update: StatusUpdate) -> None:
    """Only as a version comes or begins to serve, so that an upgrade alone takes nothing away."""
    before, rollout = update.snapshot.status.state, update.snapshot.rollout
    if before is None or _in_use(before) == _in_use(update.state):
        return
    spec = _stored_size(rollout.dump()) if rollout else 0
    room = ETCD_BYTES - RESERVED_BYTES - spec - min(spec, ANNOTATION_BYTES)
    while _stored_size(update.current().dump()) > room:
        state = update.state
        needed = (state.returning_to, *state.earlier[:1])
        spare = [version for version in state.earlier if version not in needed]
        if state.checkpoints:
            update.drop_checkpoints(*state.checkpoints)
        elif state.withdrawn:
            update.state = state.replace(withdrawn=state.withdrawn[:-1] or None)
        elif spare:
            update.state = state.replace(earlier=tuple(v for v in state.earlier if v != spare[-1]))
            update.record("hold", Cause(Reason.VERSION_FORGOTTEN, version_forgotten(spare[-1])))
        else:
            return


def _in_use(state: State) -> list[str]:
    return [version.identity for version in (state.serving, *(state.run.arms if state.run else ()))]


def _stored_size(value: object) -> int:
    """The API server writes each of <, > and & as an escape of six bytes."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="replace")) + 5 * sum(map(text.count, "<>&"))
