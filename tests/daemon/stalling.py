"""The daemon, but each placement stalls at its end: it makes the file $STALL and waits for it to go."""

import os
import time
from pathlib import Path

from rtaffinityd.main import main

from rtaffinity.placement import Placer

apply, stall = Placer.apply, Path(os.environ["STALL"])


def stalling(*arguments):
    apply(*arguments)
    stall.touch()
    while stall.exists():
        time.sleep(0.01)


Placer.apply = stalling
main()
