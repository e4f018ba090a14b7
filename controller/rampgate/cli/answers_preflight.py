"""`rampgate preflight`: the regression gate as a command for CI."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rampgate.cli.answers import PANEL, RunNumber
from rampgate.cli.client import RolloutClient, call, path_of, target_of
from rampgate.cli.options import (
    ConfigFile,
    Format,
    Kubeconfig,
    KubeContext,
    Namespace,
    Output,
    Server,
)
from rampgate.cli.terminal import print_json, say
from rampgate.errors import UserError

if TYPE_CHECKING:
    from rampgate.preflight.results import CaseResult

_STYLES = {"pass": "green", "regression": "bold red", "flaky": "yellow", "fail": "yellow"}

app = typer.Typer()


@app.command(rich_help_panel=PANEL)
def preflight(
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
    config: ConfigFile = None,
    run: RunNumber = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    server: Server = None,
) -> None:
    """Put fixed cases to stable and the candidate. Exits 1 on a regression, 2 if unfinished."""
    import msgspec

    if file:
        from rampgate.preflight.from_file import run_from_file

        name, results = run_from_file(file, name, cases, (stable, candidate), secrets, config)
    elif name and not (cases or stable or candidate):
        results = _stage_results(target_of(server, namespace, context, kubeconfig), name, run)
    else:
        raise UserError("give -f FILE to run the cases, or only NAME to see a stage's results")
    if output == Format.JSON:
        print_json(msgspec.to_builtins(results))
    else:
        _show(results)
    if junit:
        _write_junit(junit, name, results)
    if any(result.finding == "regression" for result in results):
        raise typer.Exit(1)
    if pending := [result for result in results if result.finding == "pending"]:
        problem = next((result.problem for result in pending if result.problem), None)
        raise UserError(f"the preflight has not finished{f': {problem}' if problem else ''}")


def _stage_results(target: RolloutClient, name: str, run: int | None) -> "list[CaseResult]":
    import msgspec

    from rampgate.preflight.results import CaseResult

    with target.admin() as client:
        path = path_of(target, name, "/preflight")
        answer = call(client, "GET", path, params={"run": run} if run else {})
    if not (results := msgspec.json.decode(answer.content, type=list[CaseResult])):
        raise UserError(f"that run of {name} has no preflight stage")
    return results


def _show(results: "list[CaseResult]") -> None:
    from rampgate.preflight.results import detail_lines

    for result in results:
        old, new = result.stable, result.candidate
        flaky = result.finding != "flaky" and "flaky" in (old.standing, new.standing)
        notes = ["capability"] * result.capability + ["flaky"] * flaky
        say(
            f"{result.finding:<10}  {result.name}{f' ({_listed(notes)})' if notes else ''}: "
            f"candidate {new.passed}/{new.tries}, stable {old.passed}/{old.tries}",
            _STYLES.get(result.finding, ""),
        )
        if new.evidence or old.evidence or new.doubts:
            for line in detail_lines(result):
                say(" " * 12 + line.replace("\n", " "))
    counts = Counter(result.finding for result in results)
    say(_listed([f"{count} {finding}" for finding, count in counts.items()]), "bold")


def _listed(words: list[str]) -> str:
    return ", ".join(words)


def _write_junit(path: Path, name: str, results: "list[CaseResult]") -> None:
    from rampgate.preflight.junit import junit_xml

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(junit_xml(name, results))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
