"""Exit status 1 is a verdict: no locale, reader or crash may give it."""

import os
import subprocess
import sys

import pytest

from tests.support.standalone import resources
from tests.support.tenant import QUICK

COMMAND = (sys.executable, "-m", "rampgate")
ROLLOUT = {"stable": {"name": "v1", "url": "http://127.0.0.1:1"}}
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
CRASH = """
import rampgate.__main__, rampgate.spec.yaml_files as files
def fail(*_): raise {}
files.read_documents = fail
rampgate.__main__.main()
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "règle.yaml"
    path.write_text(resources(QUICK, ROLLOUT))
    return path


@pytest.mark.parametrize(
    ("env", "shown"),
    [
        (ASCII_LOCALE, "qualité日本".encode()),
        ({"PYTHONIOENCODING": "ascii"}, rb"qualit\xe9\u65e5\u672c"),
        ({"PYTHONIOENCODING": "latin-1"}, b"qualit\xe9\\u65e5\\u672c"),
    ],
)
def test_any_name_can_be_shown_in_any_locale(file, env, shown):
    policy = QUICK | {"guardrails": [{"name": "qualité日本", "errors": {}, "margin": "20pp"}]}
    file.write_text(resources(policy, ROLLOUT))
    command = [
        *COMMAND,
        "plan",
        "-f",
        file,
        "--requests-per-minute=1000",
        "--units=100000",
        "--baseline=qualité日本=0.01",
    ]
    done = subprocess.run(command, capture_output=True, env=os.environ | env)
    assert (done.returncode, done.stderr) == (0, b"")
    assert shown in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["validate", "-f", "règle.yaml"], 0), (["validate", "-f", "missing"], 2)],
)
def test_a_reader_that_has_left_changes_no_status(file, arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=writer, cwd=file.parent)
    os.close(writer)
    assert done.returncode == status


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_result_that_cannot_be_written_is_an_error(file):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COMMAND, "validate", "-f", file], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert done.stderr == b"Error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize(
    "error", ["KeyError", "EOFError", "BrokenPipeError(32, '')", "BaseException"]
)
def test_a_crash_has_a_status_of_its_own(file, error):
    command = [sys.executable, "-c", CRASH.format(error), "validate", "-f", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 70
    assert "Traceback" in done.stderr and done.stderr.endswith("and no verdict.\n")
