"""Undoes the trial of a writer that was killed and that no service manager looks after."""

import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from rtaffinity.output import reporting_errors, say
from rtaffinity.placement.journal import Journal
from rtaffinity.placement.lock import WriterBusy
from rtaffinity.placement.placer import Placer
from rtaffinity.process import guard


def guarding(run_dir: Path) -> AbstractContextManager[int]:
    return guard('read -r _; exec "$@"', sys.executable, "-P", "-m", __name__, str(run_dir))


def main(run_dir: Path) -> None:
    if not Journal(run_dir).path.exists():
        return
    # A writer that came first has made the same recovery.
    with reporting_errors("rtaffinity"), suppress(WriterBusy), Placer(run_dir, briefly=True) as placer:
        if placer.recovered:
            say(f"rtaffinity: {placer.recovered}", err=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
