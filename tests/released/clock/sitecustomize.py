"""Moves the clock of each Python process that has this folder on its PYTHONPATH."""

import os
import time

_real_time, _shift = time.time, float(os.environ["CLOCK_SHIFT"])
time.time = lambda: _real_time() + _shift
