"""Simulated threads: the events that the kernel would trace, and the response times that are true."""

import random
from bisect import bisect_right

import numpy as np

from rtaffinity.config.values import Source
from rtaffinity.latency.trace.activations import RUN, SLEEP, TIMER, WAKE, WAKE_IN_INTERRUPT
from rtaffinity.latency.trace.meter import Meter
from tests.latency.bench import task

US, MS, SECOND = 10**3, 10**6, 10**9
START = 1000 * SECOND
PACES = ("absolute", "rest", "usleep", "packets")


class Thread:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.now = START
        self.events = []
        self.true_us = []

    def work(self, ns):
        self.now += ns + self.random.randrange(US)

    def sleep_until(self, expiry, delay=0):
        self.events.append((TIMER, self.now, expiry))
        if expiry > self.now:
            self.wait_until(expiry + self.random.randrange(5 * US, 15 * US), delay, WAKE_IN_INTERRUPT)

    def wait_until(self, time, delay=0, wake=WAKE, sleep=SLEEP):
        if time > self.now + US:
            self.events += [(sleep, self.now + US, 0), (wake, time, 0), (RUN, time + delay + 3 * US, 0)]
            self.now = time + delay + 3 * US

    def loop(self, pace, period, cycles, work=50 * US, block=0, delay=0, by_timer=False, drift=0.0):
        """`work`, `block` and `delay` (from waking to running) are numbers, or functions of the cycle."""
        due, self.period_us = self.now, period / US
        for cycle in range(cycles):
            busy, blocked, late = (v(cycle) if callable(v) else v for v in (work, block, delay))
            due = self.now + period if pace == "usleep" else due + round(period * (1 + drift))
            if pace == "packets":
                self.wait_until(due + self.random.randrange(8 * US), late, WAKE_IN_INTERRUPT)
            elif pace == "absolute" or due > self.now:
                self.sleep_until(due + (pace != "absolute") * self.random.randrange(US), late)
            self.work(busy)
            if blocked:
                end = self.now + blocked + self.random.randrange(20 * US)
                self.sleep_until(end) if by_timer else self.wait_until(end)
                self.work(10 * US)
            self.true_us.append((self.now - due) / US)
        return self


def readings(*threads, period_us=None, source=Source.RESPONSE, until=None, step=100 * MS):
    """The meter, and what each read gives."""
    meter = Meter(task("loop", source, period_us))
    for tid in range(len(threads)):
        meter.start(tid, START)
    times = [[event[1] for event in thread.events] for thread in threads]
    end = until or min(thread.now for thread in threads)
    reads, then = [], 0
    for now in [*range(START + step, end, step), end]:
        events = {
            tid: thread.events[bisect_right(times[tid], then) : bisect_right(times[tid], now)]
            for tid, thread in enumerate(threads)
        }
        reads.append(meter.feed(events, now))
        then = now
    return meter, reads


def measure(*threads, **options):
    return np.concatenate(readings(*threads, **options)[1])
