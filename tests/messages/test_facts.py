"""Every fact has its sentence, and every reason its line in the manual."""

import inspect
import re
from pathlib import Path

import pytest

from rampgate import messages
from rampgate.facts import blockers, grounds, remarks
from rampgate.spec.reasons import Reason, Urgency, reference
from rampgate.spec.status import Status

SENTENCES = "".join(path.read_text() for path in Path(messages.__file__).parent.glob("*.py"))
FACTS = [
    name
    for module in (blockers, grounds, remarks)
    for name, fact in inspect.getmembers(module, inspect.isclass)
    if fact.__module__ == module.__name__ and not fact.__subclasses__()
]
SAID_AS_ITS_PARENT_IS = {"BaselineUnusable", "Decision"}


@pytest.mark.parametrize("name", sorted(set(FACTS) - SAID_AS_ITS_PARENT_IS))
def test_a_fact_has_a_case_in_messages(name):
    assert re.search(rf"(case|isinstance\(blocker,) (facts\.)?{name}\b", SENTENCES)


def test_the_page_of_reasons_is_current():
    page = Path(__file__).parents[2] / "docs/reasons.md"
    assert page.read_text() == reference(), "run `make reference`"


@pytest.mark.parametrize("reason", Reason)
def test_a_reason_has_a_meaning_and_if_someone_must_act_a_remedy(reason):
    assert reason.meaning
    assert reason.remedy or reason.urgency > Urgency.FAULT


def test_a_later_releases_reason_is_kept_as_it_was_written():
    status = Status.model_validate({"reason": "SomethingNew"})
    assert (status.reason.urgency, status.dump()["reason"]) == (Urgency.NONE, "SomethingNew")
