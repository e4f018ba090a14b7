"""The other stage and metric kinds, as the overview shows them during their demos."""

import re

import httpx
import pytest

from tests.support.processes import RAMPGATE, Process, eventually, free_port


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "shown"),
    [
        ("interleave", r"results mixed with.*<h2>Interleaving</h2>.*with \d+ votes"),
        ("bandit", r"candidates compete for.*<h2>Bandit</h2>.*% among \d"),
        ("holdback", r"of users stay on.*Long-run effect"),
        ("drift", r"The predictions are [\d.]+\spp apart"),
    ],
)
def test_each_kind_is_shown(scenario, shown):
    admin = f"127.0.0.1:{free_port()}"
    with Process(RAMPGATE, "demo", "--scenario", scenario, "--keep", "--admin", admin) as demo:

        def overview():
            page = httpx.get(f"http://{admin}/rollouts/default/{scenario}", timeout=30).text
            return re.search(shown, page, re.DOTALL)

        eventually(overview, timeout=200, interval=0.3)
        assert httpx.get(f"http://{admin}/v1/rollouts/default/{scenario}/report").is_success
        assert "Traceback" not in demo.output
