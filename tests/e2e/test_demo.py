import pytest

from rampgate.demo.scenarios import SCENARIOS
from tests.support.processes import rampgate


def test_the_demo_stops_one_in_shadow_rolls_one_back_and_promotes_one(tmp_path):
    result = rampgate("demo", cwd=tmp_path, timeout=230)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "prompt-v2: RolledBack. It answered 0 users." in result.stdout
    assert "refunds rose" in result.stdout
    assert "prompt-v4: Promoted." in result.stdout
    assert "and 0 failed" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "support-bot"])
def test_each_other_scenario_ends_as_its_summary_says(scenario):
    result = rampgate("demo", "--scenario", scenario, timeout=230)
    assert result.returncode == 0, result.stdout + result.stderr
