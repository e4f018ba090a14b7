"""Rewrites the golden files, for a change of behaviour that is meant. Review the diff.

    python -m tests.golden.record [PART_OF_A_PATH ...]

A file in decisions/ lists, under `@seconds phase reason`, the fields of the stored status that
changed at that look. `^` stands for the status's message, and `>` marks a command or an edit.

The files in statuses/ are what the release e8052ea stored, so one that exists is never rewritten.
"""

import json
import sys

from tests.golden.cases import GOLDEN, HERE, SCENARIOS, STATUSES, expected_of, played


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def record(wanted):
    for path, make in GOLDEN.items():
        if not wanted or any(part in path for part in wanted):
            _write(HERE / path, make())
    for scenario in () if wanted else SCENARIOS:
        for name, stored in played(scenario).statuses.items():
            if not (path := STATUSES / f"{name}.json").exists():
                fields = expected_of(stored) | {"status": stored}
                lines = (f'"{key}": {json.dumps(value)}' for key, value in fields.items())
                _write(path, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1:])
