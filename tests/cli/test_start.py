"""Every command's module is imported at each start, which a rollback must not wait for."""

import subprocess
import sys

SLOW = {"aiohttp", "asyncio", "fastapi", "httpx", "kubernetes", "numpy", "rich.table", "sqlalchemy"}


def test_starting_imports_nothing_slow():
    script = "import sys, rampgate.cli.main; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "rampgate.cli.run_control" in imported
    assert not SLOW.intersection(imported)
