"""Watches the placement in force between searches. One bad window raises no alarm."""

import math
from collections import deque
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from rtaffinity.config.values import SystemTest
from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal, Verdict
from rtaffinity.model.tally import ENDLESS_BURST, Bursts, Tally, count_above
from rtaffinity.tuning.job import Job
from rtaffinity.tuning.measurement import describe
from rtaffinity.tuning.window import DEFAULT_LONGEST_S, SHORTEST_S, WARM_UP_S, Plan

_MEMORY_S = 600
_ALARM_LASTS_S = 5.0
_SILENCE_S = 5.0
_SUSPECT_S = 4.0  # About how long a change of load takes to be noticed.
_UNREPEATED_TEST_LASTS_S = 3600.0
_DENSE = 20  # Times the allowed rate of misses.


class _Second(NamedTuple):
    time_s: int
    samples_before: int
    misses: int
    over_max: int


class _TenMinutes:
    """The seconds that had misses, with running sums."""

    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque()
        self.misses = self.squares = self.seconds_over_max = 0

    @property
    def samples_before(self) -> int:
        return self._seconds[0].samples_before

    def add(self, time_s: int, samples_before: int, misses: int, over_max: int) -> None:
        second = _Second(time_s, samples_before, misses, over_max)
        if self._seconds and self._seconds[-1].time_s == time_s:
            self._sum(begun := self._seconds.pop(), -1)
            second = begun._replace(misses=begun.misses + misses, over_max=begun.over_max + over_max)
        self._seconds.append(second)
        self._sum(second, 1)
        while self._seconds[0].time_s < time_s - _MEMORY_S:
            self._sum(self._seconds.popleft(), -1)

    def since(self, time_s: float, samples_now: int) -> tuple[int, int]:
        """The misses, and the samples from the first of them on."""
        seconds = list(takewhile(lambda second: second.time_s >= time_s, reversed(self._seconds)))
        return sum(second.misses for second in seconds), samples_now - seconds[
            -1
        ].samples_before if seconds else 0

    def _sum(self, second: _Second, sign: int) -> None:
        self.misses += sign * second.misses
        self.squares += sign * second.misses**2
        self.seconds_over_max += sign * (second.over_max > 0)


class Stream:
    """A task whose samples keep coming. Its verdict rests on the last half to whole longest window."""

    def __init__(self, goal: Goal, now_s: float) -> None:
        self._goal = goal
        self._from_s: float | None = None
        self._heard_s = now_s
        self._gap_s = 0.0
        self._older, self._newer = Tally(goal), Tally(goal)
        self._newer_from_s = now_s
        self._bursts = Bursts(goal.burst_gap)
        self.samples = self.latest_misses = self._misses = 0
        self._memory = _TenMinutes()
        self._alarm, self._alarm_s = "", -math.inf

    def add(self, batch: Batch, now_s: float) -> None:
        if self._from_s is None:  # However long a move took, the first batch after it is from before it.
            self._from_s = now_s
        if now_s - self._from_s <= WARM_UP_S:
            self.latest_misses = count_above(batch, self._goal.limit_us)
            return
        if len(batch.latency_us):
            self._gap_s, self._heard_s = now_s - self._heard_s, now_s
        if self._is_newer_full(now_s):
            self._older, self._newer, self._newer_from_s = self._newer, Tally(self._goal), now_s
        before = self._newer.misses
        self._newer.add(batch)
        self.latest_misses = misses = self._newer.misses - before
        if misses:
            self._count(batch, misses, now_s)
        else:
            self._bursts.skip(len(batch.latency_us))
        self.samples += len(batch.latency_us)
        if misses and (alarm := self._evidence()):
            self._alarm, self._alarm_s = alarm, now_s

    def recent(self, now_s: float) -> Tally:
        is_silent = now_s - self._heard_s > max(_SILENCE_S, 5 * min(self._gap_s, DEFAULT_LONGEST_S))
        return Tally(self._goal) if is_silent else self._older + self._newer

    def alarm(self, now_s: float) -> str | None:
        return self._alarm if now_s - self._alarm_s < _ALARM_LASTS_S else None

    def is_suspect(self, now_s: float) -> bool:
        """Whether the last seconds missed too often. That is no proof, but enough to prefer what is known."""
        misses, samples = self._memory.since(now_s - _SUSPECT_S, self.samples)
        return misses > 3 * max(1, self._goal.allowance(samples))

    def _is_newer_full(self, now_s: float) -> bool:
        age_s, samples = now_s - self._newer_from_s, self._newer.samples
        enough = self._goal.fewest_samples if age_s > DEFAULT_LONGEST_S / 2 else self._goal.ample_samples / 2
        return age_s > SHORTEST_S and samples >= enough

    def _count(self, batch: Batch, misses: int, now_s: float) -> None:
        assert self._goal.limit_us
        self._bursts.add(batch.latency_us > self._goal.limit_us)
        self._misses += misses
        self._memory.add(int(now_s), self.samples, misses, count_above(batch, self._goal.max_us))

    def _evidence(self) -> str | None:
        goal, bursts = self._goal, self._bursts.recent
        if bursts[-1].misses >= ENDLESS_BURST:
            return f"{bursts[-1].misses} misses in one burst"
        total, span = sum(burst.misses for burst in bursts), bursts[-1].last - bursts[0].first + 1
        # The largest is left out, so that one long stall among stray misses does not pass for a trend.
        is_dense = (total - max(burst.misses for burst in bursts)) * goal.samples_per_miss >= _DENSE * span
        if is_dense and (len(bursts) == bursts.maxlen or total >= ENDLESS_BURST):
            return f"{total} misses within {span} samples"
        # After a change nothing speaks for the placement yet, so less evidence is needed against it.
        is_new = self.samples <= goal.ample_samples
        if is_new and self._bursts.count >= 5 and self._misses > 2 * goal.allowance(goal.ample_samples):
            return f"{self._misses} misses in the first {self.samples} samples"
        memory = self._memory
        if memory.seconds_over_max >= 2:
            return "samples over its maximum, more than once in ten minutes"
        misses, samples = memory.misses, self.samples - memory.samples_before
        if misses > 1.2 * samples / goal.samples_per_miss + 4 * math.sqrt(memory.squares):
            return f"{misses} misses in {samples} samples, where {goal.allowance(samples)} are allowed"
        return None


class Tested:
    """A task measured by a system test, whose last result stands until it is stale."""

    def __init__(self, goal: Goal, test: SystemTest, plan: Plan) -> None:
        self._last, self._last_s = Tally(goal), -math.inf
        self._lasts_s = 2 * (test.every_s + plan.test_s) if test.every_s else _UNREPEATED_TEST_LASTS_S
        self._is_alarmed = False
        self.samples = 0

    def add(self, batch: Batch, now_s: float) -> None:
        is_trusted = self._last.verdict is Verdict.MET
        self._last, self._last_s = Tally(self._last.goal), now_s
        self._last.add(batch)
        self.samples += self._last.samples
        is_gross = self._last.is_hopeless(self._last.samples)
        self._is_alarmed = self._last.verdict is Verdict.UNMET and (is_gross or not is_trusted)

    def recent(self, now_s: float) -> Tally:
        return self._last if now_s - self._last_s < self._lasts_s else Tally(self._last.goal)

    def alarm(self, now_s: float) -> str | None:
        is_fresh = self.recent(now_s) is self._last
        return f"its test gave {describe(self._last)}" if self._is_alarmed and is_fresh else None


class Vigil:
    def __init__(self, job: Job, now_s: float) -> None:
        self._job = job
        self.now_s = now_s
        self.tasks: dict[str, Stream | Tested] = {}
        self.has_voided_tests = True
        """Until whoever starts the system tests anew clears it."""
        self.restart()

    def restart(self, tests_too: bool = True) -> None:
        """Forget what was seen. A system test makes a load of its own, so no change of load voids it."""
        job = self._job
        self.has_voided_tests |= tests_too
        for name, goal in job.goals.items():
            if name not in job.tested:
                self.tasks[name] = Stream(goal, self.now_s)
            elif tests_too:
                self.tasks[name] = Tested(goal, job.tested[name], Plan(job.limits.window_s))

    def add(self, batches: Mapping[str, Batch], now_s: float) -> int:
        """Returns the misses among them, system tests aside."""
        self.now_s, misses = now_s, 0
        for name in batches.keys() & self.tasks.keys():
            (task := self.tasks[name]).add(batches[name], now_s)
            misses += task.latest_misses if isinstance(task, Stream) else 0
        return misses

    def recent(self) -> dict[str, Tally]:
        return {name: task.recent(self.now_s) for name, task in self.tasks.items()}

    def alarm(self) -> str | None:
        for name, task in self.tasks.items():
            if evidence := task.alarm(self.now_s):
                return f"{name} misses its deadline: {evidence}"
        return None

    def is_suspect(self) -> bool:
        return any(isinstance(task, Stream) and task.is_suspect(self.now_s) for task in self.tasks.values())

    def has_held(self, present: frozenset[str]) -> bool:
        """Whether every deadline has been met for as long as a trial needs to be confirmed."""
        recent = {name: tally for name, tally in self.recent().items() if name in present}
        return bool(recent) and all(
            tally.verdict is Verdict.MET
            and (name in self._job.tested or self.tasks[name].samples >= 2 / 3 * tally.goal.ample_samples)
            for name, tally in recent.items()
        )
