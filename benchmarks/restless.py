"""A task for the soak, whose threads and children come and go: `restless.py CONTROL_FILE`.

The control file is JSON, and `wakeups_per_s` in it says how often the main thread wakes.
"""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path


def main(control_file: str) -> None:
    parent = os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while os.getppid() == parent:
        threading.Thread(target=time.sleep, args=(random.uniform(0, 3),), daemon=True).start()
        if random.random() < 0.2:
            os.posix_spawnp("sleep", ["sleep", "1"], {})
        rate = json.loads(Path(control_file).read_text())["wakeups_per_s"]
        for _ in range(rate // 2):
            time.sleep(1 / rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
