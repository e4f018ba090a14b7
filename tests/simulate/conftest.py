from functools import partial

import pytest

from tests.support.policy_commands import run_command


@pytest.fixture
def command(tmp_path):
    return partial(run_command, tmp_path)
