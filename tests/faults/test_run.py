import sys
from pathlib import Path

import pytest

from tests.faults.processes import missing_requirement
from tests.support.processes import Process


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_promise_is_kept_through_a_seeded_fault_run():
    if missing := missing_requirement():
        pytest.skip(missing)
    command = (sys.executable, "-m", "tests.faults.run", "--seed=1", "--minutes=2")
    with Process(*command, cwd=Path(__file__).parents[2]) as run:
        assert run.popen.wait() == 0
