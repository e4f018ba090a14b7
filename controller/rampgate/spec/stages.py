"""The stages of a plan."""

from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from rampgate.spec.base import Choice, FieldError, JsonPath, Model, Name, UrlPath
from rampgate.spec.cases import Case
from rampgate.spec.quantities import Duration, Percent

VERDICT_PERCENT = 50
"""The largest share at which the two arms can be the same size."""


class StageSettings(Model):
    duration: Duration = 0.0
    """The least time spent in the stage."""
    require: tuple[Name, ...] = Field((), max_length=33)
    """Metrics that must be settled before the run leaves the stage."""


class PreflightStage(StageSettings):
    cases: tuple[Case, ...] = Field(min_length=1, max_length=500)
    """The cases, each put to both stable and the candidate."""
    repeats: int = Field(3, ge=1, le=20)
    """How often each case runs. It passes only if every try does."""
    path: UrlPath | None = None
    """Where cases are sent, if not to the protocol's usual path."""
    request: dict[str, Any] = Field(default_factory=dict)
    """Fields that every case's request has, such as `model` and `tools`."""
    judge: Name = "default"
    """The judge, named in the controller's configuration, that answers rubrics."""


class ShadowStage(StageSettings):
    percent: Percent = 10
    """The percentage of units whose requests are mirrored."""
    warmup: Duration = 0.0
    """How long mirrored calls go uncounted, so that a cold candidate is not judged cold."""


class InterleaveStage(StageSettings):
    percent: Percent
    """The percentage of units that get a merged list."""
    json_path: JsonPath
    """Where the ranked list is in the answer."""
    item: JsonPath = "$"
    """Where an item's id is within the item."""
    event: Name = "click"
    """The outcome `event` that names a request and the item that was chosen."""
    window: Duration = 1800.0
    """How long after a unit's first merged list its clicks count towards its vote."""
    wait: Duration = 0.1
    """How long after stable's answer the candidate's may come."""


class BanditStage(StageSettings):
    percent: Percent = Field(le=VERDICT_PERCENT)
    """The most, in percent, that the candidate and the challengers serve together."""


class CanaryStage(StageSettings):
    percent: Percent
    """The percentage of units that the candidate serves."""


class ApprovalStage(StageSettings):
    """Waits for `rampgate approve`, at the share that the run has reached."""


class HoldbackStage(StageSettings):
    percent: Percent = Field(le=VERDICT_PERCENT)
    """The percentage of units that stay on the old version after promotion."""


class Stage(Choice):
    choices = ("preflight", "shadow", "interleave", "bandit", "canary", "approval", "holdback")

    preflight: PreflightStage | None = None
    """Put fixed cases to both models, and stop on a regression."""
    shadow: ShadowStage | None = None
    """Mirror live requests to the candidate. No user sees its answers."""
    interleave: InterleaveStage | None = None
    """Merge two rankers' lists, and count whose items are chosen."""
    bandit: BanditStage | None = None
    """Pick among the candidate and the challengers."""
    canary: CanaryStage | None = None
    """Let the candidate serve a share of the units."""
    approval: ApprovalStage | None = None
    """Wait for a person."""
    holdback: HoldbackStage | None = None
    """After promotion, keep a few units on the old version."""

    @cached_property
    def step(self) -> StageSettings:
        """The chosen kind's settings."""
        step: StageSettings = self.chosen
        return step

    @cached_property
    def percent(self) -> float | None:
        percent: float | None = getattr(self.step, "percent", None)
        return percent

    @cached_property
    def fraction(self) -> float:
        """Its `percent` as a share from 0 to 1."""
        return (self.percent or 0) / 100

    @cached_property
    def title(self) -> str:
        return f"{self.kind} {self.percent:g}%" if self.percent else self.kind

    @model_validator(mode="after")
    def _timed(self) -> Self:
        if (self.holdback or self.bandit) and not self.step.duration:
            raise FieldError(f"{self.kind}.duration", "is needed; write one like 7d")
        return self


def check_order(stages: tuple[Stage, ...]) -> None:
    """Refuse a sequence of stages that no run could follow."""
    rank = 0
    share = 0.0
    for index, stage in enumerate(stages):
        path = f"stages[{index}]"
        if index and stages[index - 1].holdback:
            raise FieldError(path, "follows the holdback, which must be the last stage")
        if stage.approval:
            continue
        if Stage.choices.index(stage.kind) < rank:
            raise FieldError(
                path, f"{stage.kind} must come before {Stage.choices[rank]}; move it up"
            )
        rank = Stage.choices.index(stage.kind)
        if stage.canary:
            _check_share(f"{path}.canary.percent", share, stage.canary.percent)
            share = stage.canary.percent
    for index, stage in enumerate(stages):
        if not share and (stage.holdback or stage.bandit or stage.interleave):
            raise FieldError(f"stages[{index}]", f"{stage.kind} needs a canary stage too; add one")
        if stage.holdback and stage.holdback.percent > 100 - share:
            raise FieldError(
                f"stages[{index}].holdback.percent",
                f"would move users back from the candidate's {share:g}%; lower one of the two",
            )
    if all(stage.approval for stage in stages):
        raise FieldError("stages", "tests nothing; add a shadow or a canary stage")


def _check_share(path: str, before: float, percent: float) -> None:
    if percent <= before:
        raise FieldError(path, f"canary shares must rise; make it more than {before:g}")
    if not before and percent > VERDICT_PERCENT:
        raise FieldError(
            path, "the verdict needs a canary stage at or below 50; add one before this"
        )
