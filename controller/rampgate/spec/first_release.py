"""The status that release 0.1.0 stored, where it differs from today's."""

import re
from typing import Any

_WINDOW_START = re.compile(r"stage/(.+)/(\d+)/start")


def with_typed_notes(run: dict[str, Any]) -> dict[str, Any]:
    """That release kept a run's `stageState` and `approvalWait` as `notes`, numbers by name."""
    notes = run["notes"] if isinstance(run["notes"], dict) else {}
    state = {
        "unitsBefore": notes.get("stage/before", 0),
        "growth": notes.get("stage/growth"),
        "rounds": notes.get("stage/rounds", 0),
        "approvedAt": notes.get("stage/approved"),
        "windows": [
            _window(notes, *found.groups())
            for found in map(_WINDOW_START.fullmatch, notes)
            if found
        ],
    }
    if "stage/census" in notes:
        state["census"] = {"age": notes.get("stage/census-age"), "gained": notes["stage/census"]}
    return run | {"stageState": state, "approvalWait": notes.get("waited", 0)}


def _window(notes: dict[str, float], metric: str, minutes: str) -> dict[str, Any]:
    prefix = f"stage/{metric}/{minutes}"
    counts = {
        arm: [notes.get(f"{prefix}/{arm}-events"), notes.get(f"{prefix}/{arm}-total")]
        for arm in ("control", "candidate")
    }
    return {"metric": metric, "minutes": minutes, "time": notes[f"{prefix}/start"]} | counts
