"""A 1 kHz task that alternates between two loads: `cycler.py TASK CPU CPU SECONDS...`.

The light load wakes 100 times a second and is quick only on the first CPU. The heavy one wakes 500 times
and is quick only on the second. As each phase ends it prints what it saw in it: its misses and its moves.
"""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

QUICK_US, SLOW_US, DEADLINE_US = 50, 900, 200
SAMPLES_PER_REPORT, REPORT_EVERY_S = 10, 0.01


def main(task, first_cpu, second_cpu, *lengths_s):
    with contextlib.suppress(PermissionError):  # It takes 1 % of a CPU, and must keep time on a busy host.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    address = str(Path(os.environ["RTAFFINITY_RUN_DIR"], "latency.sock"))
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    due_s = end_s = time.monotonic()
    mask, parent = os.sched_getaffinity(0), os.getppid()
    for number, length_s in enumerate(lengths_s):
        good, naps = ({int(second_cpu)}, 5) if number % 2 else ({int(first_cpu)}, 1)
        end_s, misses, moves = end_s + float(length_s), 0, 0
        while due_s < end_s and os.getppid() == parent:
            before, mask = mask, os.sched_getaffinity(0)
            moves += mask != before
            misses += SAMPLES_PER_REPORT * (mask != good)
            line = f"{task} {QUICK_US if mask == good else SLOW_US}\n"
            with contextlib.suppress(OSError):
                sender.sendto(SAMPLES_PER_REPORT * line.encode(), address)
            for _ in range(naps):
                due_s += REPORT_EVERY_S / naps
                time.sleep(max(0, due_s - time.monotonic()))
        print(misses, moves, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
