"""One search on a real node, from start to end, for `tune` and `demo`."""

import select
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rtaffinity.errors import Error, InputError
from rtaffinity.node.memory import RELEASED
from rtaffinity.node.node import Node
from rtaffinity.node.problem import idle_problem
from rtaffinity.node.tasks import find_breach
from rtaffinity.placement.guardian import guarding
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import Aim, persist
from rtaffinity.tuning.machine import Decision
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Result

# Ctrl-Z ends the search too: suspended, it would leave a trial in force with nobody watching.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


def tune(node: Node, progress: Progress, on_tick: Callable[[], None], improve: bool = False) -> Result:
    """Whatever ends it early, even SIGKILL, the trial in force is undone."""
    job = Job.of(node.config)
    if not job.goals:
        raise InputError(
            f"{node.config.place}: no task is critical", "give one a `deadline` or `role: critical`"
        )
    if (pause := node.session.memory.pause) and pause != RELEASED:
        raise Error(f"rtaffinity is paused: {pause}", "start the daemon and run `rtaffinity resume`")
    for fault in node.view.faults():
        raise fault
    if not job.among(node.view.present).goals:
        raise InputError(f"{node.config.place}: no critical task can be moved: {node.view.remarks()[0]}")
    idle_problem(node.view, node.session.placer)
    with deferring_signals() as caught, guarding(node.session.run_dir), node:
        accepted = node.placements.accepted
        if breach := accepted and find_breach(accepted, node.view, node.view.present):
            node.session.log(Decision("search", breach))
        with closing(persist(node.runner, progress, Aim(improve, bool(breach)))) as steps:
            try:
                next(steps)
                while not caught:
                    select.select(node.sources.filenos(), [], [], node.busy_interval_s)
                    node.runner.observe(tick := node.tick(closely=True))
                    steps.send(tick)
                    on_tick()
            except StopIteration as end:
                result: Result = end.value
                return result
    remedy = "only a search that ends by itself keeps its best placement; `trials.budget` makes it end sooner"
    raise Error(
        f"stopped by {signal.Signals(caught.pop()).name}; every task is back where it was",
        remedy if progress.trials > 1 else None,
    )


@contextmanager
def deferring_signals() -> Iterator[set[int]]:
    """A signal must not break into a move or an undo, so it is only noted, and heeded between ticks."""
    caught: set[int] = set()
    before = {number: signal.signal(number, lambda got, _: caught.add(got)) for number in _SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
