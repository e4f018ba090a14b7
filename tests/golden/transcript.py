"""Runs a scenario, and writes down what changes in the stored status from look to look."""

import json
import math

from tests.golden import driver

_OPENED = ("state", "state.run")


def rounded(value):
    """Floats to nine significant digits, which machines agree on. Whole numbers stay exact."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    if isinstance(value, float) and math.isfinite(value) and not value.is_integer():
        return float(f"{value:.9g}") if abs(value) > 1e-14 else 0.0
    return value


def compact(value):
    """JSON without the quotes round its keys and strings."""
    if isinstance(value, dict):
        return "{" + " ".join(f"{key}={compact(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(compact, value)) + "]"
    if isinstance(value, str):
        return value.replace("\n", "\\n")
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _shortened(value, message):
    """The status's message is not repeated, and backends are named. The plan has its hash."""
    if isinstance(value, dict):
        if "backend" in value:
            value = value | {"backend": value["backend"]["name"]}
        return {key: _shortened(item, message) for key, item in value.items() if key != "plan"}
    if isinstance(value, list):
        return [_shortened(item, message) for item in value]
    return "^" if value == message else value


def _flattened(record, prefix=""):
    fields = {}
    for key, value in record.items():
        if prefix + key in _OPENED:
            fields |= _flattened(value, f"{prefix}{key}.")
        elif value not in ([], {}):
            fields[prefix + key] = value
    return fields


def _conditions(conditions):
    """Each as `type=status`, with what differs from the condition before it."""
    parts, before = [], {}
    for condition in conditions:
        rest = {key: value for key, value in condition.items() if key not in ("type", "status")}
        news = (compact(rest[key]) or "-" for key in sorted(rest) if rest[key] != before.get(key))
        parts.append(" ".join([f"{condition['type']}={condition['status']}", *news]))
        before = rest
    return " | ".join(parts)


class Transcript(driver.Driver):
    def __init__(self, name):
        super().__init__(name)
        self.lines, self.statuses, self.reasons = [], {}, set()
        self._start, self._written, self._history = self.now, {}, set()

    def start(self, policy, rollout, **models):
        self.policy, self.rollout, self.models = policy, rollout, models
        self.look(seconds=0)

    def look(self, requests=0, seconds=30):
        self._pass(requests, seconds)
        self._write()

    def run(self, looks=12, requests=500, seconds=30, stage=None, phase=None):
        """Look until the run ends or reaches a stage or phase. Looks that only move numbers are
        not written down, except for the last."""
        for _ in range(looks):
            before = self._outline()
            self._pass(requests, seconds)
            run = self.status["state"].get("run")
            arrived = run and run["stage"] == stage and "enteredAt" in run
            if not run or arrived or self.status["phase"] == phase:
                break
            if self._outline() != before:
                self._write()
        self._write()

    def edit(self, **fields):
        self.rollout = {key: value for key, value in (self.rollout | fields).items() if value}
        self.generation += 1
        self.lines.append(f"> edit {', '.join(fields)}")
        self.look()

    def leave(self, **commands):
        self.status = driver.reopened(self.status | {"commands": commands})
        self.lines.append(f"> {compact(commands)}")

    def command(self, **commands):
        self.leave(**commands)
        self.look()

    def keep(self, name):
        """Offer the whole status as a fixture."""
        self.statuses[name] = self.status

    def _pass(self, requests, seconds):
        self.serve(requests)
        self.now += seconds
        self.decide()
        self.reasons.add(self.status["reason"])

    def _outline(self):
        status = self.status
        verdicts = [metric["verdict"] for metric in status["metrics"]]
        return status["reason"], status["state"]["serial"], len(status["warnings"]), verdicts

    def _write(self):
        message = self.status["message"]
        fields = _flattened(rounded(_shortened(self.status, message))) | {"message": message}
        fields["metric order"] = [metric["name"] for metric in fields.get("metrics", ())]
        fields |= {f"metric {metric.pop('name')}": metric for metric in fields.pop("metrics", ())}
        fields["conditions"] = _conditions(fields["conditions"])
        fields["routing"] = rounded(driver.routing(self.status))
        fields |= {"replicas": self.replicas} if self.replicas else {}
        journal = fields.pop("state.journal", ())
        texts = {key: compact(value) for key, value in fields.items()}
        lines = [f"{key}: {texts[key]}" for key in texts if texts[key] != self._written.get(key)]
        lines.sort()
        gone = self._written.keys() - texts.keys()
        if not any(key.startswith("state.run.") for key in texts):
            gone = {"state.run" if key.startswith("state.run.") else key for key in gone}
        if gone:
            lines.append(f"gone: {', '.join(sorted(gone))}")
        for entry in journal:
            if entry["id"] not in self._history:
                self._history.add(entry["id"])
                self.reasons.add(entry["reason"])
                entry["time"] -= self._start
                lines.append(f"history: {compact({k: v for k, v in entry.items() if v != 0})}")
        if lines:
            self.lines.append(f"@{self.now - self._start:g}s {fields['phase']} {fields['reason']}")
            shown = ("phase: ", "reason: ")
            self.lines += [f" {line}" for line in lines if not line.startswith(shown)]
        self._written = texts
