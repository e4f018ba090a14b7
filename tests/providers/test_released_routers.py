"""Whatever a spec has gained since release 0.1.0, that release's routers read the status."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

from rampgate.routing import routing_of
from rampgate.spec import first_release
from rampgate.spec.policy import PolicySpec
from rampgate.spec.router_status import read_router_status
from rampgate.spec.state import Run
from rampgate.spec.status import Status
from tests.released.release import assert_released_router_accepts, released_source

GOLDEN = Path(__file__).parents[1] / "golden/statuses"
STORED = {path.stem: json.loads(path.read_text())["status"] for path in GOLDEN.glob("*.json")}

COUNTS = {"events": "sum:a{b:{{name}}}.as_count()", "total": "sum:c{b:{{name}}}.as_count()"}
BY_UNIT = {"name": "a", "errors": {}, "margin": "1pp", "per": "unit"}
TLS = {"ca": {"secret": {"name": "ca", "key": "ca.crt"}}}
BACKEND = {"name": "v9", "url": "https://v9.test"}
BACKEND_FIELDS = {"tls": TLS, "remove": ["max_tokens", "text.format"]}
VERSIONS = ("serving", "passthrough", "run.control", "run.candidate")
VERSION_LISTS = ("earlier", "dismissed", "run.challengers")


def version(**fields):
    return {"backend": BACKEND | fields, "identity": "9"}


EXAMPLES = {
    **{
        f"{place}.backend.{name}": {
            place: version(**{name: value}) if place in VERSIONS else [version(**{name: value})]
        }
        for place in VERSIONS + VERSION_LISTS
        for name, value in BACKEND_FIELDS.items()
    },
    "match.models": {"match": {"models": ["small"]}},
    "run.plan.match.models": {"run.plan.match": {"models": ["small"]}},
    "run.plan.bake": {"run.plan.bake": "1h"},
    "run.plan.primary.per": {"run.plan.primary": BY_UNIT},
    "run.plan.guardrails.per": {"run.plan.guardrails": [BY_UNIT]},
    "run.plan.primary.datadog": {
        "run.plan.unit": {"request": {}},
        "run.plan.primary": {"name": "a", "datadog": COUNTS, "better": "lower", "margin": "1pp"},
    },
    "run.plan.guardrails.datadog": {
        "run.plan.guardrails": [
            {"name": "load", "datadog": {"query": "avg:load{*}", "max": 1}},
            {"name": "errors", "errors": {}, "margin": "1pp"},
        ]
    },
}
"""For each field or word that is new since the release, a change of `status.state` that uses it:
the new values by their paths."""

# Both releases run this. It lists each field and word, and whether a router must know it.
VOCABULARY = """
import json
from typing import Literal, get_args, get_origin
from pydantic import BaseModel
from rampgate.spec.state import State

def types_in(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)

def paths(model, prefix):
    model.model_rebuild()
    for field in model.model_fields.values():
        path = prefix + field.alias
        yield path, model.model_config["extra"] == "forbid"
        for each in types_in(field.annotation):
            if get_origin(each) is Literal:
                yield from ((f"{path}={word}", True) for word in get_args(each))
            elif isinstance(each, type) and issubclass(each, BaseModel):
                yield from paths(each, path + ".")

print(json.dumps(dict(paths(State, ""))))
"""


def vocabulary(**env):
    command = [sys.executable, "-P", "-c", VOCABULARY]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def changed(changes, name="progressing-canary"):
    status = copy.deepcopy(STORED[name])
    for path, value in changes.items():
        *parents, last = path.split(".")
        place = status["state"]
        for step in parents:
            place = place[step]
        place[last] = value
    return Status.model_validate(status)


def assert_followed_and_read_whole(statuses):
    revisions = [routing_of(status).revision for status in statuses]
    assert assert_released_router_accepts(*statuses) == revisions
    for status in statuses:
        for read in (
            Status.model_validate(status.dump()),
            Status.model_validate_json(status.model_dump_json()),
            read_router_status(status.dump() | {"stages": "of a later release"}),
        ):
            assert read.state == status.state
            assert read.state.run.plan.hash == status.state.run.plan.hash
        run = status.state.run
        assert Run.model_validate_json(run.model_dump_json(exclude_none=True)) == run


def test_everything_new_since_the_release_has_an_example():
    today = vocabulary()
    new = today.keys() - vocabulary(PYTHONPATH=str(released_source())).keys()
    within_new = tuple(path + mark for path in new for mark in ".=")
    outermost = {path for path in new if today[path] and not path.startswith(within_new)}
    assert outermost == set(EXAMPLES), "add each to EXAMPLES, which a released router then reads"


def test_a_released_router_follows_each_example_and_today_reads_it_whole():
    statuses = [changed(changes) for changes in EXAMPLES.values()]
    assert all('"additions"' in status.model_dump_json() for status in statuses)
    assert_followed_and_read_whole(statuses)


def test_a_released_router_gets_remove_as_nulls():
    fields = BACKEND_FIELDS["remove"]
    status = changed({"serving": version(remove=fields, body={"text": {"x": 1}})})
    body = status.dump()["state"]["serving"]["backend"]["body"]
    assert body == {"max_tokens": None, "text": {"format": None, "x": 1}}


def test_a_released_router_cannot_call_a_candidate_that_it_would_call_wrongly():
    for example in ("run.candidate.backend.tls", "run.plan.match.models"):
        run = changed(EXAMPLES[example]).dump()["state"]["run"]
        assert run["candidate"]["backend"]["headers"] == first_release._UNREADABLE_HEADER
        assert not run["control"]["backend"]["headers"]


def test_stored_versions_keep_their_identity():
    states = (Status(**stored).state for stored in STORED.values())
    versions = [version for state in states if state for version in state.versions]
    bare = [version for version in versions if not version.backend.workload]
    assert bare and all(version.backend.identity() == version.identity for version in bare)


def test_a_status_that_uses_nothing_new_has_no_additions():
    for stored in STORED.values():
        assert '"additions"' not in Status.model_validate(stored).model_dump_json()


def test_later_fields_and_words_need_no_code_of_their_own(monkeypatch):
    """Today's are taken for later ones, by striking them from the release's vocabulary."""
    for owner, name in {"PolicySpec": "alpha", "Guardrail": "baseline", "Service": "port"}.items():
        monkeypatch.setitem(first_release._FIELDS, owner, first_release._FIELDS[owner] - {name})
    monkeypatch.setitem(first_release._VALUES, "LatencySource.of", "response")
    monkeypatch.setitem(first_release._VALUES, "State.protocol", "json")
    slow = {"name": "slow", "latency": {"of": "firstToken"}, "margin": "10%"}
    errors = {"name": "errors", "errors": {}, "margin": "1pp", "baseline": "2%"}
    stages = [{"shadow": {"require": ["slow", "errors"]}}, {"canary": {"percent": 50}}]
    plan = {"unit": {"header": "a"}, "primary": slow, "guardrails": [errors], "stages": stages}
    backend = {"name": "v2", "service": {"name": "v2", "port": 8000}}
    status = changed(
        {"run.plan": plan, "run.stage": 1, "run.candidate.backend": backend, "protocol": "openai"}
    )
    state = status.dump()["state"]
    stored = state["run"]["plan"]
    assert "alpha" not in stored and "baseline" not in stored["guardrails"][0]
    assert stored["guardrails"][0]["errors"] and "latency" not in stored["primary"]
    assert stored["primary"]["name"] != "slow"
    assert state["run"]["candidate"]["backend"]["service"] == {"name": "v2"}
    assert "protocol" not in state
    assert_followed_and_read_whole([status])

    plain = status.state.run.replace(plan=PolicySpec(unit={"header": "a"}, stages=stages[1:]))
    assert "additions" not in plain.dump()
