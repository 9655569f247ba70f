"""A 1 kHz loop that reports how long after its due time each cycle ends.

python example.py control 10000
"""

import sys
import time

from rtaffinity.latency.client import Reporter

PERIOD_S = 0.001

if len(sys.argv) != 3:
    sys.exit(f"usage: {sys.argv[0]} TASK CYCLES")

with Reporter(sys.argv[1]) as reporter:
    due_s = time.monotonic()
    for _ in range(int(sys.argv[2])):
        due_s += PERIOD_S
        time.sleep(max(0, due_s - time.monotonic()))
        # The cycle's work goes here.
        reporter.record((time.monotonic() - due_s) * 1e6)
