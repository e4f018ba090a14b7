"""Commands for what models said: review, captures, case and preview."""

import hashlib
import json
import secrets
import sys
import time
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from rampgate.cli.client import RolloutClient, call, path_of, target_of
from rampgate.cli.options import (
    Format,
    Kubeconfig,
    KubeContext,
    Namespace,
    Output,
    RolloutName,
    Server,
)
from rampgate.cli.run_control import PATIENCE, leave
from rampgate.cli.terminal import console, errors, plain, print_json, say
from rampgate.errors import UserError
from rampgate.spec.quantities import format_duration, parse_duration

if TYPE_CHECKING:
    import httpx

PANEL = "Read answers"
LONGEST_PREVIEW = 30 * 86_400
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}

RunNumber = Annotated[int | None, typer.Option("--run", min=1, help="Default: the latest run.")]

app = typer.Typer()


class ReviewChoice(StrEnum):
    ALL = "all"
    UNSURE = "unsure"
    SURE = "sure"
    LABELLED = "labelled"


@app.command(rich_help_panel=PANEL)
def review(
    name: RolloutName,
    kind: Annotated[
        ReviewChoice, typer.Option("--only", help="Which verdicts to show.")
    ] = ReviewChoice.ALL,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show.")] = 50,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=yes|no", help="Give a label without being asked. Repeatable."),
    ] = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Label answers that a judge has seen, which settles its doubts and calibrates it."""
    target = target_of(server, namespace, context, kubeconfig)
    labels, path = dict(map(_label_option, label or ())), path_of(target, name, "/review")
    with target.admin() as client:
        if labels:
            items = [_label(client, target, path, id, given) for id, given in labels.items()]
        else:
            items = call(client, "GET", path, params={"kind": kind, "limit": limit}).json()
        if output == Format.JSON:
            print_json(json.loads(json.dumps(items), parse_constant=str))
        elif labels:
            for item in items:
                _show_verdict(item)
        else:
            _go_through(client, target, path, items)


def _label_option(text: str) -> tuple[str, bool]:
    id, _, answer = text.lower().partition("=")
    if len(id) != 16 or id.strip("0123456789abcdef") or answer not in _ANSWERS:
        raise UserError(f"--label {text}: write a verdict's id, then =yes or =no")
    return id, _ANSWERS[answer]


def _label(client: "httpx.Client", target: RolloutClient, path: str, id: str, label: bool) -> Any:
    body = {"label": label, "by": (target.whoami() or "")[:256] or None}
    return call(client, "POST", f"{path}/{id}", json=body).json()


def _go_through(client: "httpx.Client", target: RolloutClient, path: str, items: list[Any]) -> None:
    if not items:
        say("Nothing waits for a label.")
    for number, item in enumerate(items, 1):
        console.rule(plain(f"{number} of {len(items)}: {item['metric']} {item['id']}"))
        _show_exchange(item)
        if "label" in item:
            _show_verdict(item)
        elif (answer := _ask()) == "q":
            return
        elif answer in _ANSWERS:
            try:
                _show_verdict(_label(client, target, path, item["id"], _ANSWERS[answer]))
            except UserError as error:
                errors.print(plain(f"Not stored: {error}", "red"))


def _ask() -> str:
    while True:
        try:
            answer = input("[y]es, [n]o, [s]kip or [q]uit? ").strip().lower()
        except EOFError:
            return "q"
        if answer in (*_ANSWERS, "s", "skip", "q", "quit"):
            return answer[0]


def _show_exchange(item: dict[str, Any]) -> None:
    request = item["request"]
    rest = dict(request) if isinstance(request, dict) else request
    if isinstance(rest, dict) and isinstance(rest.get("messages"), list):
        for message in rest.pop("messages"):
            if isinstance(message, dict) and message.keys() == {"role", "content"}:
                _show_part(message["role"], message["content"])
            else:
                _show_part("message", message)
    if rest:
        _show_part("request", rest)
    _show_part("answer", item["answer"])
    for tool in item["toolCalls"]:
        _show_part("calls", f"{tool['name']} {tool['arguments']}")
    say(item["question"], "bold")


def _show_part(title: object, content: object) -> None:
    """Indented, so that no text can pass for another part."""
    say(f"{title}:".replace("\n", " "), "cyan")
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    say("  " + text.replace("\n", "\n  "))


def _show_verdict(item: dict[str, Any]) -> None:
    verdict = item["verdict"]
    said = {True: "said yes", False: "said no", None: "was unsure"}[verdict["passed"]]
    say(
        f"Labelled {'yes' if item['label'] else 'no'}. The judge {said} "
        f"({verdict['probability']:.0%} yes): {verdict['reason']}",
        "dim" if verdict["passed"] in (None, item["label"]) else "yellow",
    )


@app.command(rich_help_panel=PANEL)
def captures(
    name: RolloutName,
    run: RunNumber = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Print a run's captured exchanges as JSON Lines, disagreements and failures first."""
    target = target_of(server, namespace, context, kubeconfig)
    with target.admin() as client:
        path = path_of(target, name, "/captures")
        lines = call(client, "GET", path, params={"run": run} if run else {}).content
    if sys.stdout.isatty():
        say(lines.decode().rstrip("\n"))
    else:
        sys.stdout.buffer.write(lines)


@app.command(rich_help_panel=PANEL)
def case(
    name: RolloutName,
    request: Annotated[str, typer.Argument(help="A captured exchange's id.")],
    case_name: Annotated[str | None, typer.Option("--name", help="What to call the case.")] = None,
    guards: Annotated[str | None, typer.Option(help="The failure that it guards against.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Print a preflight case that repeats a captured exchange."""
    import yaml

    from rampgate.responses.redaction import BLANK
    from rampgate.spec.cases import Case
    from rampgate.spec.load import parse

    target = target_of(server, namespace, context, kubeconfig)
    with target.admin() as client:
        path = path_of(target, name, f"/captures/{quote(request, safe='')}/case")
        made = call(client, "GET", path).json()
    made |= {field: text for field, text in (("name", case_name), ("guards", guards)) if text}
    parse(Case, made)
    text = yaml.safe_dump([made], sort_keys=False, allow_unicode=True, width=100)
    print(text, end="")
    if BLANK in text:
        errors.print(plain(f"Put made-up values where the case says {BLANK}.", "yellow"))


@app.command(rich_help_panel=PANEL)
def preview(
    name: RolloutName,
    lasts: Annotated[str, typer.Option("--for", help="How long the token works.")] = "24h",
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Print a token with which a tester reaches the candidate. Those requests are no evidence."""
    seconds, target = _lifetime(lasts), target_of(server, namespace, context, kubeconfig)
    status = target.get(name).status
    if status.phase not in ("Progressing", "Holding"):
        raise UserError(f"{name} is {status.phase or 'starting'}, with no candidate to preview")
    token, expires = secrets.token_urlsafe(32), time.time() + seconds
    digest = hashlib.sha256(token.encode()).hexdigest()
    _until_free(target, name)  # Status has room for one waiting token.
    leave(target, name, "preview", digest=digest, expires=expires, run=status.run)
    _until_free(target, name)
    if output == Format.JSON:
        print_json({"header": "x-rampgate-preview", "token": token, "expires": expires})
        return
    print(token)
    until = f"for {format_duration(seconds)}, or until this run ends"
    errors.print(
        plain(f"Send it as header x-rampgate-preview to reach {status.candidate} {until}.")
    )


def _lifetime(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UserError(f"--for: {error}") from None
    if not 0 < seconds <= LONGEST_PREVIEW:
        raise UserError(f"--for: must be above zero and at most {format_duration(LONGEST_PREVIEW)}")
    return seconds


def _until_free(target: RolloutClient, name: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while target.get(name).status.pending.preview:
        if time.monotonic() > deadline:
            raise UserError("the controller has not taken the preview token; is it running?")
        time.sleep(0.05)
