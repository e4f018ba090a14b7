"""Each preflight case's result, as the API gives it and as JUnit XML."""

from typing import Literal

from msgspec import Struct

CaseState = Literal["pass", "regression", "flaky", "fail", "pending"]


class CaseArmResult(Struct, rename="camel"):
    standing: CaseState
    """Never `regression`, which takes both arms."""
    passed: int
    tries: int
    evidence: list[str]
    doubts: list[str]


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
        candidate = self.candidate
        kind = "flaky case" if candidate.standing == "flaky" else "case"
        if self.capability:
            kind = "capability case"
        why = f": it {candidate.evidence[0]}" if candidate.evidence else ""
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
