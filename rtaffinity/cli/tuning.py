"""How `tune` and `demo` show a search: progress as it goes, and its result."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rtaffinity.cli.explain.headline import show_goal, show_late
from rtaffinity.cli.wording import is_success, say_outcome, say_rule, shield_effect, show_candidate
from rtaffinity.config.units import show_us
from rtaffinity.config.values import Config
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.model.accepted import AcceptedPlacement
from rtaffinity.model.causes import Findings
from rtaffinity.node.foreground import tune
from rtaffinity.node.memory import describe_policy
from rtaffinity.node.node import Node
from rtaffinity.node.session import Session, open_session
from rtaffinity.output import say, say_table
from rtaffinity.text import printable, sentence, show_assignment
from rtaffinity.tuning.machine import Decision
from rtaffinity.tuning.measurement import describe
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.remedies import causes_data, remedy
from rtaffinity.tuning.remedies import describe as describe_cause
from rtaffinity.tuning.result import Result
from rtaffinity.tuning.window import Ending


class ForegroundSearch:
    """A search, run by making this."""

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        state_dir: Path,
        *,
        improve: bool = False,
        netns_pid: int | None = None,
        masks_only: bool = False,
        check: Callable[[Session], None] = lambda _: None,
        longest_s: float = math.inf,
    ) -> None:
        """`check` may refuse the search once the lock is held. No trial goes on beyond `longest_s`."""
        self._ends_s = time.monotonic() + longest_s
        self.config = config
        self._progress = Progress()
        self._live = Live(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._shown_s = 0.0
        with open_session(run_dir, state_dir, _show, netns_pid=netns_pid, masks_only=masks_only) as session:
            check(session)
            self._node = node = Node(config, session)
            with self._live:
                self.result: Result = tune(node, self._progress, self._on_tick, improve)
            self.accepted: AcceptedPlacement | None = node.placements.accepted
            self._shield = session.placer.shield

    @property
    def exit_status(self) -> int:
        return 0 if is_success(self.result.outcome) else 1

    @property
    def trials(self) -> int:
        return self._progress.trials

    @property
    def cost(self) -> str | None:
        """What the trials cost, as a clause."""
        return self._progress.cost.describe()

    def to_dict(self) -> dict[str, object]:
        result, accepted = self.result, self.accepted
        before, after, policy = result.baseline, result.in_force, accepted and accepted.policy
        return {
            "outcome": result.outcome,
            "reason": "; ".join(filter(None, (result.reason, result.advice))),
            "changed": result.winner is not None,
            "confirmed": bool(after and after.ending is Ending.CONFIRMED),
            "assignment": accepted and accepted.assignment,
            "placement": accepted and {task: sorted(cpus) for task, cpus in accepted.placement.items()},
            "settings": accepted.settings if accepted else {},
            "shield": self._shield and asdict(self._shield),
            "trials": self._progress.trials,
            "policy": policy.clauses if policy else [],
            "sentence": policy and policy.sentence,
            "latency_us": after.percentiles_us if after else {},
            "max_us": after.maxima_us if after else {},
            "misses": {name: tally.misses for name, tally in after.tallies.items()} if after else {},
            "samples": {name: tally.samples for name, tally in after.tallies.items()} if after else {},
            "trial_misses": self._progress.cost.misses,
            "trial_max_us": self._progress.cost.worst_us,
            "advice": result.advice,
            "baseline_us": before.percentiles_us if before else {},
            "baseline_max_us": before.maxima_us if before else {},
            "baseline_causes": {name: causes_data(found.causes) for name, found in self._findings.items()},
        }

    def show(self, next_step: str) -> None:
        result = self.result
        say_outcome(result.outcome, self._progress.trials, result.reason, next_step)
        self._say_top_cause()
        for clause in filter(None, (self._late_cycles(), self.cost, result.advice)):
            say(printable(sentence(clause)))
        self.show_placement()

    def show_placement(self) -> None:
        say()
        header = ("TASK", "CPUS", "GOAL", "BEFORE", "MAX", "AFTER", "MAX")
        say_table(header, (self._row(task.name) for task in self.config.tasks))
        if shield := self._shield:
            say(f"\nThe shield keeps {shield_effect(asdict(shield))}.")
            for text in shield.left:
                say(printable(f"Despite it, {text}."), colour="yellow")
        say_rule(describe_policy(self.accepted))

    @property
    def _findings(self) -> dict[str, Findings]:
        return self.result.baseline.main_findings() if self.result.baseline else {}

    def _say_top_cause(self) -> None:
        if (before := self.result.baseline) and (name := next(iter(self._findings), None)):
            cause = self._findings[name].causes[0]
            has_limit = before.tallies[name].goal.limit_us
            what = f"{name} was late" if has_limit else f"the slowest cycles of {name} were slow"
            say(printable(f"Before the search, {what} mostly because {describe_cause(cause)}."))
            if not self.result.winner:
                say(remedy(cause))
        if self.result.winner and self.exit_status:
            for name, found in islice(self.result.winner.main_findings().items(), 1):
                say(printable(f"Now {name} is late mostly because {describe_cause(found.causes[0])}."))
                say(remedy(found.causes[0]))

    def _late_cycles(self) -> str | None:
        """A deadline holds at a percentile, so `met` does not say that no cycle was late."""
        after = self.result.in_force
        limited = [tally for tally in after.tallies.values() if tally.goal.limit_us] if after else []
        late, cycles = sum(tally.misses for tally in limited), sum(tally.samples for tally in limited)
        return f"under the placement now in force, {show_late(late, cycles)}" if cycles else None

    def _row(self, task: str) -> list[str | None]:
        cpus = self.accepted and self.accepted.placement.get(task)
        row = [task, format_cpu_list(cpus) if cpus else "as before"]
        before, after = self.result.baseline, self.result.in_force
        if not before or not after or task not in before.tallies:
            return [*row, *[None] * 5]
        old, new, goal = before.tallies[task], after.tallies[task], before.tallies[task].goal
        return [
            *row,
            show_goal(goal),
            *map(show_us, (old.percentile_us, old.max_us, new.percentile_us, new.max_us)),
        ]

    def _on_tick(self) -> None:
        if time.monotonic() > self._ends_s:
            self._progress.cost.overrun = "its time was up"  # That ends trials as a spent budget does.
        self._show_window()

    def _show_window(self) -> None:
        window, trial, now_s = self._progress.window, self._node.runner.trial, self._node.runner.now_s
        if window and now_s >= self._shown_s + 0.5 and self._live.console.is_terminal:
            self._shown_s = now_s
            what = f"trying {show_assignment(trial.candidate.assignment)}" if trial else "baseline"
            tails = "; ".join(f"{name} {describe(tally)}" for name, tally in window.tallies.items())
            samples = min(tally.samples for tally in window.tallies.values())
            line = printable(f"{what}: {samples} samples; {tails}")
            self._live.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)


def _show(decision: Decision) -> None:
    if decision.event in ("move", "undo"):  # The line of each trial says as much.
        return
    numbers = decision.numbers
    line = f"{decision.event}: {decision.reason}"
    if candidate := show_candidate(numbers):
        name = f"trial {numbers['trial']}" if decision.event == "trial" else f"trial {numbers['trial']} again"
        line = f"{name}: {candidate}: {decision.reason}"
        if decision.event == "trial":
            best = numbers["best"]
            leader = show_assignment(best) if isinstance(best, Mapping) else "the baseline"
            line += f" (best so far: {'this' if numbers['is_best'] else leader})"
    with suppress(OSError):  # A closed terminal or pipe is no reason to abandon the search.
        print(printable(line), file=sys.stderr, flush=True)
