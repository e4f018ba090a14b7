"""What a rollout's revisions are called. A name is also a Service's, and a label's value."""

import re

from rampgate.spec.resources import Key

_HASH_LENGTH = 10
_LONGEST_STEM = 40


def revision_name(rollout: Key, digest: str) -> str:
    return f"{_stem(rollout)}-{digest[:_HASH_LENGTH]}"


def is_revision_name(rollout: Key, name: str) -> bool:
    return re.fullmatch(f"{_stem(rollout)}-[0-9a-f]{{{_HASH_LENGTH}}}", name) is not None


def _stem(rollout: Key) -> str:
    stem = rollout.name.replace(".", "-")
    return (stem if stem[0].isalpha() else f"r{stem}")[:_LONGEST_STEM].rstrip("-")
