"""TODO."""

from typing import Literal

from msgspec import Struct

CaseArmState = Literal["pass", "flaky", "fail", "pending"]

CaseState = Literal["pass", "regression", "flaky", "fail", "pending"]


class CaseArmResult(Struct, rename="camel"):
    standing: CaseArmState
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
        new, old = self.candidate, self.stable
        why = f": it {new.evidence[0]}" if new.evidence else ""
        kind = (
            "capability case"
            if self.capability
            else "flaky case"
            if new.standing == "flaky"
            else "case"
        )
        return (
            f"{kind} {self.name} passes {new.passed} of {new.tries} tries "
            f"({old.passed} on stable){why}"
        )


def detail_lines(result: CaseResult) -> list[str]:
    """What the case guards against, and all of its evidence."""
    lines = [f"guards against: {result.guards}"] if result.guards else []
    for name, arm in (("candidate", result.candidate), ("stable", result.stable)):
        lines += [f"{name} {found}" for found in arm.evidence]
        lines += [f"{name}: {doubt}" for doubt in arm.doubts]
    return lines
