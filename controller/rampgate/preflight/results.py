"""Each preflight case's result, as the API gives it and as JUnit XML."""

import re
from collections.abc import Sequence
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from msgspec import Struct

CaseState = Literal["pass", "regression", "flaky", "fail", "pending"]

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ELEMENTS = {"regression": "failure", "pending": "error", "flaky": "skipped", "fail": "skipped"}
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


class CaseArmResult(Struct, rename="camel"):
    standing: CaseState
    """Never `regression`, which takes both arms."""
    passed: int
    tries: int
    evidence: list[str]
    doubts: list[str]
    fault: str | None = None
    """Its first failure. Unlike the evidence and the doubts, this quotes no answer."""


class CaseResult(Struct, rename="camel"):
    name: str
    guards: str | None
    capability: bool
    finding: CaseState
    """`regression` is the only one that blocks."""
    stable: CaseArmResult
    candidate: CaseArmResult
    problem: str | None = None

    @property
    def summary(self) -> str:
        """For status, so it quotes no answer."""
        candidate = self.candidate
        kind = "flaky case" if candidate.standing == "flaky" else "case"
        if self.capability:
            kind = "capability case"
        why = f" because it {candidate.fault}" if candidate.fault else ""
        return (
            f"{kind} {self.name} passes {candidate.passed} of {candidate.tries} tries "
            f"({self.stable.passed} on stable){why}"
        )


def detail_lines(result: CaseResult) -> list[str]:
    """What the case guards against, and all of its evidence."""
    lines = [f"guards against: {result.guards}"] if result.guards else []
    for name, arm in (("candidate", result.candidate), ("stable", result.stable)):
        lines += [f"{name} {found}" for found in arm.evidence]
        lines += [f"{name}: {doubt}" for doubt in arm.doubts]
    return lines


def junit_xml(suite_name: str, results: Sequence[CaseResult]) -> bytes:
    """Only what blocks is a failure."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=suite_name, tests=str(len(results)))
    for result in results:
        case = SubElement(suite, "testcase", classname=suite_name, name=result.name)
        if tag := _ELEMENTS.get(result.finding):
            pending = result.problem or "the case did not finish"
            message = _clean(pending if result.finding == "pending" else result.summary)
            SubElement(case, tag, message=message).text = _clean("\n".join(detail_lines(result)))
        elif result.candidate.doubts:
            SubElement(case, "system-out").text = _clean("\n".join(detail_lines(result)))
    for tag, count in _COUNTS.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    document: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _clean(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
