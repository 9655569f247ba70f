"""One search on a real node, from start to end, for `tune` and `demo`."""

import select
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rtaffinity.errors import Error, InputError
from rtaffinity.node.breach import find_breach
from rtaffinity.node.node import Node
from rtaffinity.node.problem import idle_problem
from rtaffinity.node.release import RELEASED
from rtaffinity.placement.guardian import guarding
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.persist import persist
from rtaffinity.tuning.plant import Decision, Steps, T
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Result

# Ctrl-Z ends the search too: suspended, it would leave a trial in force with nobody watching.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Stopped(Error):
    """A signal ended the search."""


def tune(node: Node, progress: Progress, on_tick: Callable[[], None], improve: bool = False) -> Result:
    """Whatever ends it early, even SIGKILL, the trial in force is undone."""
    job = Job.of(node.config)
    if not job.goals:
        raise InputError(
            f"{node.config.place}: no task is critical", "give one a `deadline` or `role: critical`"
        )
    if (pause := node.ground.memory.pause) and pause != RELEASED:
        raise Error(f"rtaffinity is paused: {pause}", "start the daemon and run `rtaffinity resume`")
    for fault in node.view.faults():
        raise fault
    if not job.among(node.present()).goals:
        raise InputError(f"{node.config.place}: no critical task can be moved: {node.view.remarks()[0]}")
    idle_problem(node.view, node.ground.placer)
    if breach := node.held and find_breach(node.held, node.view, node.present()):
        node.note(Decision("search", breach))
    with _deferring_signals() as caught, guarding(node.ground.run_dir), node:
        return _drive(node, persist(node, job, progress, improve, bool(breach)), on_tick, caught)


def _drive(node: Node, steps: Steps[T], on_tick: Callable[[], None], caught: list[int]) -> T:
    with closing(steps):
        try:
            next(steps)
            while not caught:
                select.select(node.sources.filenos(), [], [], node.interval_s)
                steps.send(node.tick())
                on_tick()
        except StopIteration as end:
            result: T = end.value
            return result
    raise Stopped(f"stopped by {signal.Signals(caught[0]).name}; every task is back where it was")


@contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """A signal must not break into a move or an undo, so it is only noted, and heeded between ticks."""
    caught: list[int] = []
    before = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in _SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
