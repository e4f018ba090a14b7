"""Commands for what models said: preflight, review, captures, case and preview."""

import hashlib
import json
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from rampgate.cli import options
from rampgate.cli.client import call, connect
from rampgate.cli.options import CommandGroup, Location, Output, OutputFormat, RolloutName
from rampgate.cli.run_control import send_command, wait_for_result
from rampgate.cli.terminal import console, plain, print_json, say, warn
from rampgate.errors import UserError
from rampgate.spec.cases import Case
from rampgate.spec.load import parse
from rampgate.spec.quantities import format_duration

if TYPE_CHECKING:
    from rampgate.preflight.results import CaseResult

LONGEST_PREVIEW = 30 * 86_400
_GRADES = {"y": True, "yes": True, "n": False, "no": False}
_CASE_STYLES = {"pass": "green", "regression": "bold red", "flaky": "yellow", "fail": "yellow"}

RunNumber = Annotated[int | None, typer.Option("--run", min=1, help="Default: the latest run.")]

group = CommandGroup("Read answers")


@group.command()
def preflight(
    location: Location,
    name: Annotated[
        str | None,
        typer.Argument(help="Without -f: the rollout whose preflight stage's results to show."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--filename", "-f", metavar="FILE", help="A rollout and its policy."),
    ] = None,
    cases: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML list of further cases.")
    ] = None,
    stable: Annotated[str | None, typer.Option(metavar="URL", help="Call stable here.")] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="URL", help="Call the candidate here.")
    ] = None,
    secrets: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds Secret headers, as NAME/KEY.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    config: options.ConfigFile = None,
    run: RunNumber = None,
    output: Output = OutputFormat.TEXT,
) -> None:
    """Put fixed cases to stable and the candidate. Exits 1 on a regression, 2 if unfinished."""
    import msgspec

    from rampgate.preflight.results import CaseResult

    if file:
        from rampgate.preflight.from_file import run_from_file

        name, results = run_from_file(file, name, cases, (stable, candidate), secrets, config)
    elif name and not (cases or stable or candidate):
        response = connect(location).fetch(name, "/preflight", run=run)
        results = msgspec.json.decode(response.content, type=list[CaseResult])
        if not results:
            raise UserError(f"that run of {name} has no preflight stage")
    else:
        raise UserError("give -f FILE to run the cases, or only NAME to see a stage's results")
    if output == OutputFormat.JSON:
        print_json(msgspec.to_builtins(results))
    else:
        _show_cases(results)
    if junit:
        _write_junit(junit, name, results)
    if any(result.finding == "regression" for result in results):
        raise typer.Exit(1)
    pending = [result for result in results if result.finding == "pending"]
    if pending:
        cause = next((f": {result.problem}" for result in pending if result.problem), "")
        raise UserError(f"the preflight has not finished{cause}")


def _show_cases(results: "list[CaseResult]") -> None:
    from rampgate.preflight.results import detail_lines

    for result in results:
        stable, candidate = result.stable, result.candidate
        notes = ["capability"] if result.capability else []
        if result.finding != "flaky" and "flaky" in (stable.standing, candidate.standing):
            notes.append("flaky")
        title = f"{result.name} ({', '.join(notes)})" if notes else result.name
        say(
            f"{result.finding:<10}  {title}: candidate {candidate.passed}/{candidate.tries}, "
            f"stable {stable.passed}/{stable.tries}",
            _CASE_STYLES.get(result.finding, ""),
        )
        if candidate.evidence or stable.evidence or candidate.doubts:
            for line in detail_lines(result):
                say(" " * 12 + line.replace("\n", " "))
    counts = Counter(result.finding for result in results)
    say(", ".join(f"{count} {word}" for word, count in counts.items()), "bold")


def _write_junit(path: Path, name: str, results: "list[CaseResult]") -> None:
    from rampgate.preflight.results import junit_xml

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(junit_xml(name, results))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


class ReviewChoice(StrEnum):
    ALL = "all"
    UNSURE = "unsure"
    SURE = "sure"
    LABELLED = "labelled"


@group.command()
def review(
    name: RolloutName,
    location: Location,
    kind: Annotated[
        ReviewChoice, typer.Option("--only", help="Which verdicts to show.")
    ] = ReviewChoice.ALL,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show.")] = 50,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=yes|no", help="Give a label without being asked. Repeatable."),
    ] = None,
    output: Output = OutputFormat.TEXT,
) -> None:
    """Label answers that a judge has seen, which settles its doubts and calibrates it."""
    client = connect(location)
    grades = dict(map(_parse_grade, label or ()))
    path = client.path(name, "/review")
    with client.admin() as admin:

        def send_grade(id: str, grade: bool) -> Any:
            body = {"label": grade, "by": client.author()}
            return call(admin, "POST", f"{path}/{id}", json=body).json()

        if grades:
            items = [send_grade(id, grade) for id, grade in grades.items()]
        else:
            items = call(admin, "GET", path, params={"kind": kind, "limit": limit}).json()
        if output == OutputFormat.JSON:
            print_json(json.loads(json.dumps(items), parse_constant=str))
        elif grades:
            for item in items:
                _show_grades(item)
        else:
            _review_interactively(items, send_grade)


def _parse_grade(text: str) -> tuple[str, bool]:
    id, _, word = text.lower().partition("=")
    if len(id) != 16 or id.strip("0123456789abcdef") or word not in _GRADES:
        raise UserError(f"--label {text}: write a verdict's id, then =yes or =no")
    return id, _GRADES[word]


def _review_interactively(items: list[Any], send_grade: Callable[[str, bool], Any]) -> None:
    if not items:
        say("Nothing waits for a label.")
    for number, item in enumerate(items, 1):
        console.rule(plain(f"{number} of {len(items)}: {item['metric']} {item['id']}"))
        _show_exchange(item)
        if "label" in item:
            _show_grades(item)
            continue
        choice = _ask_for_grade()
        if choice == "q":
            return
        if choice in _GRADES:
            try:
                _show_grades(send_grade(item["id"], _GRADES[choice]))
            except UserError as error:
                warn(f"Not stored: {error}", "red")


def _ask_for_grade() -> str:
    while True:
        try:
            word = input("[y]es, [n]o, [s]kip or [q]uit? ").strip().lower()
        except EOFError:
            return "q"
        if word in (*_GRADES, "s", "skip", "q", "quit"):
            return word[0]


def _show_exchange(item: dict[str, Any]) -> None:
    request = item["request"]
    if isinstance(request, dict) and isinstance(request.get("messages"), list):
        request = dict(request)
        for message in request.pop("messages"):
            if isinstance(message, dict) and message.keys() == {"role", "content"}:
                _show_part(message["role"], message["content"])
            else:
                _show_part("message", message)
    if request:
        _show_part("request", request)
    _show_part("answer", item["answer"])
    for tool in item["toolCalls"]:
        _show_part("calls", f"{tool['name']} {tool['arguments']}")
    say(item["question"], "bold")


def _show_part(title: object, content: object) -> None:
    """Indented, so that no text can pass for another part."""
    say(f"{title}:".replace("\n", " "), "cyan")
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    say("  " + text.replace("\n", "\n  "))


def _show_grades(item: dict[str, Any]) -> None:
    """The person's, and then the judge's."""
    judge = item["verdict"]
    said = {True: "said yes", False: "said no", None: "was unsure"}[judge["passed"]]
    say(
        f"Labelled {'yes' if item['label'] else 'no'}. The judge {said} "
        f"({judge['probability']:.0%} yes): {judge['reason']}",
        "dim" if judge["passed"] in (None, item["label"]) else "yellow",
    )


@group.command()
def captures(name: RolloutName, location: Location, run: RunNumber = None) -> None:
    """Print a run's captured exchanges as JSON Lines, disagreements and failures first."""
    lines = connect(location).fetch(name, "/captures", run=run).content
    if sys.stdout.isatty():
        say(lines.decode().rstrip("\n"))
    else:
        sys.stdout.buffer.write(lines)


@group.command("case")
def print_case(
    name: RolloutName,
    location: Location,
    request: Annotated[str, typer.Argument(help="A captured exchange's id.")],
    case_name: Annotated[str | None, typer.Option("--name", help="What to call the case.")] = None,
    guards: Annotated[str | None, typer.Option(help="The failure that it guards against.")] = None,
) -> None:
    """Print a preflight case that repeats a captured exchange."""
    import yaml

    from rampgate.responses.secret_names import BLANK

    case = connect(location).fetch(name, f"/captures/{quote(request, safe='')}/case").json()
    case |= {field: text for field, text in (("name", case_name), ("guards", guards)) if text}
    parse(Case, case)
    text = yaml.safe_dump([case], sort_keys=False, allow_unicode=True, width=100)
    print(text, end="")
    if BLANK in text:
        warn(f"Put made-up values where the case says {BLANK}.", "yellow")


@group.command()
def preview(
    name: RolloutName,
    location: Location,
    lifetime: Annotated[str, typer.Option("--for", help="How long the token works.")] = "24h",
    output: Output = OutputFormat.TEXT,
) -> None:
    """Print a token with which a tester reaches the candidate. Those requests are no evidence."""
    seconds = options.parse_seconds("--for", lifetime)
    if not 0 < seconds <= LONGEST_PREVIEW:
        raise UserError(f"--for: must be above zero and at most {format_duration(LONGEST_PREVIEW)}")
    client = connect(location)
    status = client.get(name).status
    if status.phase not in ("Progressing", "Holding"):
        raise UserError(f"{name} is {status.phase or 'starting'}, with no candidate to preview")
    token = secrets.token_urlsafe(32)
    digest = hashlib.sha256(token.encode()).hexdigest()
    expires = time.time() + seconds
    sent = send_command(client, name, "preview", digest=digest, expires=expires, run=status.run)
    answer = wait_for_result(client, name, sent)
    if answer.waiting:
        raise UserError("the controller has not taken the preview token; is it running?")
    if answer.result and answer.refused:
        raise UserError(answer.result.message)
    if output == OutputFormat.JSON:
        print_json({"header": "x-rampgate-preview", "token": token, "expires": expires})
        return
    print(token)
    until = f"for {format_duration(seconds)}, or until this run ends"
    warn(f"Send it as header x-rampgate-preview to reach {status.candidate} {until}.")
