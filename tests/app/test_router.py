import os

import pytest

from rampgate.app.router import allowed_cores


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_workers_are_no_more_than_a_cpu_limit_allows(tmp_path, files):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert allowed_cores(tmp_path) == min(len(os.sched_getaffinity(0)), 16)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert allowed_cores(tmp_path) == 1
