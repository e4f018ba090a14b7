"""The kinds of stage, by the field of a policy's stage that names one."""

from rampgate.decision.stages.approval import ApprovalKind
from rampgate.decision.stages.bandit import BanditKind
from rampgate.decision.stages.base import StageKind
from rampgate.decision.stages.canary import CanaryKind
from rampgate.decision.stages.holdback import HoldbackKind
from rampgate.decision.stages.interleave import InterleaveKind
from rampgate.decision.stages.preflight import PreflightKind
from rampgate.decision.stages.shadow import ShadowKind
from rampgate.spec.stages import Stage

KINDS: dict[str, StageKind] = {
    "preflight": PreflightKind(),
    "shadow": ShadowKind(),
    "interleave": InterleaveKind(),
    "bandit": BanditKind(),
    "canary": CanaryKind(),
    "approval": ApprovalKind(),
    "holdback": HoldbackKind(),
}


def stage_kind(stage: Stage) -> StageKind:
    return KINDS[stage.kind]
