"""A seeded fault run: `python -m tests.faults.run --seed 1 --minutes 2`. See docs/faults.md."""

import argparse
import contextlib
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.faults import promises
from tests.faults.installation import Installation
from tests.faults.observations import Step
from tests.faults.processes import missing_requirement
from tests.faults.scenario import Scenario
from tests.faults.watcher import StallMeter

_OUTSIDE = "RAMPGATE_FAULTS_OUTER_MOUNTS"


def say(text):
    print(f"{time.strftime('%T')} {text}\n", end="", flush=True)


def run(seed, minutes, folder):
    """Whether the scenario came to its end with every promise kept."""
    with contextlib.ExitStack() as stack:
        scenario = Scenario(Installation(folder, stack), stack, seed, minutes, say)
        stalls = stack.enter_context(StallMeter())
        finished = False
        try:
            scenario.run()
            finished = True
        except Exception:
            traceback.print_exc()
    seen = scenario.seen
    (folder / "observations.pickle").write_bytes(pickle.dumps(seen))
    faults = [period for period in seen.periods if not isinstance(period.what, Step)]
    print(f"\nSeed {seed}: {len(faults)} faults, {len(seen.answers):,} requests")
    print(f"The machine kept this process waiting for up to {stalls.longest:.2f} s")
    findings = promises.check(seen)
    print(*promises.report(findings), sep="\n", flush=True)
    return finished and not promises.broken(findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=2, help="of drawn faults, up to 60")
    options = parser.parse_args()
    if not 0 < options.minutes <= 60:
        parser.error("--minutes must be above 0 and at most 60")
    if missing := missing_requirement():
        parser.error(f"a fault run {missing}")
    mounts = os.readlink("/proc/self/ns/mnt")
    if os.environ.setdefault(_OUTSIDE, mounts) == mounts:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--mount", *command])
    # Killed processes leave shared memory behind, which this way ends with the namespace.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", "/dev/shm"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the processes end too.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = Path(tempfile.mkdtemp(prefix="rampgate-faults-"))
    if not run(options.seed, options.minutes, folder):
        sys.exit(f"The logs and the observations are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
