"""Decoding traces. Plain memory stands in for perf's rings, and a made-up kernel writes to it."""

import mmap
import os
import re
import struct
from contextlib import closing, contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import strategies as st

from rtaffinity.errors import Error
from rtaffinity.latency.diagnosis import history, timeline
from rtaffinity.latency.diagnosis.excess import Episode
from rtaffinity.latency.diagnosis.explainer import Explainer, LateCycles
from rtaffinity.latency.diagnosis.facts import ContextReader
from rtaffinity.latency.diagnosis.faults import FaultTracing
from rtaffinity.latency.diagnosis.forks import ForkHistory
from rtaffinity.latency.diagnosis.history import EventHistory
from rtaffinity.latency.trace import recorder, ring
from rtaffinity.latency.trace.meter import ThreadSamples
from rtaffinity.linux.procfs import Procfs
from rtaffinity.linux.tracepoints import TRACEFS, Tracepoint, read_tracepoints
from rtaffinity.model.members import Thread
from tests.fuzz.mutation import capped, damaged, fuzz
from tests.host.trees import CPU, write

PAGE, START = mmap.PAGESIZE, 10**12
LOOP = Thread(9, 1, 9, "loop", os.SCHED_FIFO, 50)
CHANCE = st.randoms(use_true_random=True)
COMMON = "common_type:H common_flags:B common_preempt_count:B common_pid:i "
TRACEPOINTS = {
    "sched/sched_switch": "prev_comm:16s prev_pid:i prev_prio:i prev_state:q "
    "next_comm:16s next_pid:i next_prio:i",
    "sched/sched_waking": "comm:16s pid:i prio:i target_cpu:i",
    "sched/sched_migrate_task": "comm:16s pid:i prio:i orig_cpu:i dest_cpu:i",
    "irq/irq_handler_entry": "irq:i name:i text:16s",
    "irq/irq_handler_exit": "irq:i ret:i",
    "irq_vectors/local_timer_entry": "vector:i",
    "irq_vectors/local_timer_exit": "vector:i",
    "irq/softirq_entry": "vec:i",
    "irq/softirq_exit": "vec:i",
    "workqueue/workqueue_execute_start": "work:q function:q",
    "workqueue/workqueue_execute_end": "work:q",
    "power/cpu_idle": "state:i cpu_id:i",
    "nmi/nmi_handler": "handler:q delta_ns:q handled:i",
}
OF_THE_RECORDER = {
    "timer/hrtimer_start": "hrtimer:q function:q expires:q softexpires:q mode:i",
    "task/task_newtask": "pid:i comm:16s clone_flags:q",
}
FIELDS = {
    name: dict(field.split(":") for field in (COMMON + fields).split())
    for name, fields in (TRACEPOINTS | OF_THE_RECORDER).items()
}
IDS = {name: number for number, name in enumerate(FIELDS, 300)}
# A record starts with the number 9, and so may a thread's id or name, or a softirq's number.
NAMES = (b"loop", b"ksoftirqd/0", b"\t", b"1234\t", b"\xff\xfe", b"", b"x" * 16)
TIDS = (0, 9, 9, 10, 11)


def format_of(name):
    lines, offset = [f"name: {name}", f"ID: {IDS[name]}", "format:"], 0
    for field, code in FIELDS[name].items():
        size = struct.calcsize(code)
        declared = f"char {field}[16]" if code == "16s" else f"int {field}"
        lines.append(f"\tfield:{declared};\toffset:{offset};\tsize:{size};\tsigned:1;")
        offset += size
    return "\n".join(lines) + "\n"


def sample(time, raw, after=b""):
    raw += bytes(-(len(raw) + 4) % 8)
    return struct.pack("=I2xHqI", 9, 20 + len(raw) + len(after), time, len(raw)) + raw + after


def any_record(chance, time):
    """Well formed, but with no regard for the records around it."""
    name = chance.choice([*TRACEPOINTS, *["sched/sched_switch", "sched/sched_waking"] * 4])
    choices = {
        "common_type": [IDS[name]],
        "name": [16 << 16 | 16],
        ".*pid": TIDS,
        ".*comm|text": NAMES,
        ".*prio": (-1, 29, 49, 120),
        "prev_state": (0, 0, 1, 1, 2, 4, 16, 256),
        ".*_cpu": (0, 1, 2),
        "state": (-1, 0, 2),
        "vec": (0, 1, 3, 9, 10),
        "delta_ns": (0, 3_000, 10**7),
        ".*": (0, 9),
    }
    raw = b""
    for field, code in FIELDS[name].items():
        value = chance.choice(next(values for key, values in choices.items() if re.fullmatch(key, field)))
        fits = isinstance(value, bytes) == code.endswith("s")
        raw += struct.pack(f"={code}", value) if fits else bytes(struct.calcsize(code))
    return sample(time, raw)


class Memory:
    """The kernel's side of one ring."""

    def __init__(self, size):
        self.map, self.size, self.head = mmap.mmap(-1, PAGE + size), size, 0

    def append(self, record):
        self._put(self.head, record)
        self.move_head(len(record))

    def prepend(self, record):
        self._put(self.head - len(record), record)
        self.move_head(-len(record))

    def move_head(self, distance):
        self.head += distance
        self.map[1024:1032] = struct.pack("=Q", self.head % 2**64)

    def _put(self, position, record):
        start = PAGE + position % self.size
        first = record[: PAGE + self.size - start]
        self.map[start : start + len(first)] = first
        self.map[PAGE : PAGE + len(record) - len(first)] = record[len(first) :]


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Its `rings` are in the order in which they were opened."""
    rings = []

    def map_ring(_descriptor, size, _protection):
        rings.append(Memory(size))
        return rings[-1].map

    monkeypatch.setattr(ring, "_open", lambda *_: os.open(os.devnull, os.O_RDONLY))
    monkeypatch.setattr(ring, "_map", map_ring)
    monkeypatch.setattr(ring, "fcntl", SimpleNamespace(ioctl=lambda *_: 0))
    for module in (history, recorder):
        monkeypatch.setattr(module, "keep_registered", lambda _: lambda: None)
    monkeypatch.setattr(history, "_CPU_BYTES", (0, 16 << 10, 0))
    monkeypatch.setattr(history, "_FAULT_BYTES", (0, 16 << 10, 0))
    monkeypatch.setattr(history, "time", SimpleNamespace(monotonic_ns=lambda: START))
    formats = {f"{TRACEFS}/events/{name}/format": format_of(name) for name in FIELDS}
    return SimpleNamespace(root=write(tmp_path, formats | {f"{CPU}/online": "0"}), rings=rings)


def fill(memory, chance, records):
    """Returns their times."""
    times = START + np.cumsum([chance.choice((1, 500, 5_000, 5_000, 200_000)) for _ in range(records)])
    for time in times.tolist():
        memory.prepend(any_record(chance, time))
    return times.tolist()


@contextmanager
def other_format(kernel, name, content):
    path = kernel.root / TRACEFS / "events" / name / "format"
    whole = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(whole)


@fuzz(damaged(format_of("sched/sched_switch")), examples=80)
def test_a_damaged_format(kernel, content):
    name = "sched/sched_switch"
    with other_format(kernel, name, content), capped():
        try:
            assert read_tracepoints({name: ["next_pid"]}, kernel.root)[name].fields["next_pid"][1] <= 8
        except FileNotFoundError as refusal:
            assert name in refusal.strerror


@fuzz(CHANCE, examples=80)
def test_another_kernels_fields_are_read_or_refused_or_done_without(kernel, chance):
    name = chance.choice(sorted(FIELDS))
    fields = list(FIELDS[name].items())
    field, code = fields.pop(at := chance.randrange(4, len(fields)))
    changes = {
        "gone": [],
        "resized": [(field, chance.choice(("i", "q", "3s", "16s")))],
        "moved": [(field, code)],
    }
    change = chance.choice(sorted(changes))
    at = chance.randint(4, len(fields)) if change == "moved" else at
    fields[at:at] = changes[change]
    with patch.dict(FIELDS, {name: dict(fields)}), other_format(kernel, name, format_of(name).encode()):
        with closing(EventHistory({0: 1}, kernel.root)) as events:
            times = fill(kernel.rings[-1], chance, 40)
            slices = timeline.cut_into_slices(events.excerpt(START, times[-1]).on(0), START, times[-1])
            assert sum(piece.end - piece.start for piece in slices) == times[-1] - START
        try:
            with closing(recorder.Recorder(kernel.root)) as tracing:
                for memory, (each, _) in zip(kernel.rings[-6:-1], recorder._TRACEPOINTS, strict=True):
                    raw = bytes(struct.calcsize("=" + "".join(FIELDS[each].values())))
                    memory.append(sample(START, raw, after=bytes(24) * (memory is kernel.rings[-6])))
                assert tracing.read(START)[2].tolist() == [START] * 5
        except Error as refusal:
            assert name in refusal.message and field in refusal.message


@pytest.mark.parametrize("registers", [False, True])
@fuzz(CHANCE, examples=30)
def test_a_ring_gives_every_record_or_says_that_some_were_lost(kernel, registers, chance):
    lost = struct.pack("=I2xHQQ", 2, 24, 0, 1)
    with closing(ring.Ring(1, 0, "", PAGE, registers)) as reader:
        memory, raw_size = kernel.rings[-1], chance.randrange(8, 100)
        for _ in range(20):
            written, is_whole = [], True
            for _ in range(chance.choice((0, 1, 2, 5, 20, 80))):
                # A kernel thread has no user registers.
                after = chance.choice((chance.randbytes(24), bytes(8))) * registers
                record = sample(START, bytes(chance.choices((0, 9, 40, 64), k=raw_size)), after)
                record = lost if chance.random() < 0.02 else record
                has_room = sum(map(len, written)) + len(record) < PAGE
                is_whole &= has_room and record is not lost
                if has_room:
                    memory.append(record)
                    written.append(record)
            try:
                with capped():
                    taken = reader.take()
            except ring.Overflow:
                assert not is_whole or sum(map(len, written)) > PAGE - 256
            else:
                assert is_whole
                assert taken == b"".join(record.ljust(reader.record_size, b"\0") for record in written)


@fuzz(CHANCE, examples=30)
def test_an_excerpt_lacks_no_event_of_the_time_that_it_calls_whole(kernel, chance):
    with closing(EventHistory({0: 1}, kernel.root)) as events:
        times = fill(kernel.rings[-1], chance, chance.choice((1, 5, 100, 250, 500)))
        for _ in range(5):
            start, end = sorted(chance.choice(times) + chance.choice((-1, 0, 1)) for _ in range(2))
            excerpt = events.excerpt(start, end)
            since, found = max(start, excerpt.whole_since(0)), [event[1] for event in excerpt.on(0)]
            assert [t for t in found if since < t <= end] == [t for t in times if since < t <= end]
            assert since == start or start < times[-150:][0], "the ring holds at least so many"


@fuzz(CHANCE, examples=60)
def test_a_ring_with_torn_records_is_still_read(kernel, chance):
    with closing(EventHistory({0: 1}, kernel.root)) as events:
        memory = kernel.rings[-1]
        times = fill(memory, chance, 40)
        for _ in range(chance.choice((1, 3, 30))):
            at = chance.randrange(PAGE + memory.size + memory.head, PAGE + memory.size)
            memory.map[at] = chance.choice((0, 8, 9, 24, 255))
        with capped():
            found = events.excerpt(START, times[-1]).on(0)
        assert len(found) <= len(times) and all(event[0] <= timeline.NMI for event in found)


@fuzz(CHANCE, examples=60)
def test_ancestors_follow_the_latest_births_although_ids_are_used_again(kernel, chance):
    forks, births = ForkHistory(Tracepoint(315, {"child_pid": (44, 4)})), []
    for cpu in (0, 1):
        forks.open(cpu)
    for time in range(START, START + chance.choice((0, 1, 5, 200))):
        births.append((parent := chance.choice(TIDS[1:]), child := chance.choice(TIDS[1:])))
        raw = struct.pack("=H2xi16si16si", 315, parent, chance.choice(NAMES), parent, b"\t", child)
        chance.choice(kernel.rings[-2:]).prepend(sample(time, raw))
    line = [9]
    for parent, child in reversed(births):
        line += [parent] * (child == line[-1])
    with capped():
        assert list(forks.ancestors(9)) == line[1:]
    forks.close((0, 1))


@fuzz(CHANCE, examples=60)
def test_faults_are_in_order_however_far_the_kernel_writes_during_the_read(kernel, chance):
    with closing(EventHistory({}, kernel.root)) as events:
        events.follow_faults([LOOP])
        memory, now, copy = kernel.rings[-1], START, ring.OverwrittenRing.copy

        def fault(count):
            nonlocal now
            for _ in range(count):
                now += chance.choice((300, 2_000, 50_000))
                memory.prepend(struct.pack("=I2xHqq", 9, 24, now, chance.choice((7, 7, 8, 9))))

        def interrupted(*arguments):
            fault(chance.choice((0, 0, 3, 700)))
            return copy(*arguments)

        fault(chance.choice((0, 1, 2, 100, 700)))
        with patch.object(ring.OverwrittenRing, "copy", interrupted):
            spans, since = events.faults(LOOP, START, now)
        assert all(since <= start < until for start, until in spans) and since >= START
        assert all(before[1] < after[0] for before, after in pairwise(spans))


@fuzz(CHANCE, examples=60)
def test_events_in_any_order_explain_no_more_than_a_cycle_took(kernel, chance):
    with closing(EventHistory({0: 1, 1: 1}, kernel.root)) as events:
        end = max(fill(memory, chance, chance.choice((1, 10, 80)))[-1] for memory in kernel.rings[-2:])
        faults = FaultTracing(events, Procfs(kernel.root))
        explainer = Explainer(
            events, ContextReader(events.forks, kernel.root), faults, lambda *_: chance.choice((0, 50_000))
        )
        explainer.follow(frozenset([LOOP]))
        faults.follow(frozenset([LOOP]), START)
        marks = sorted({START + 1, *(chance.randint(START + 1, end + 1000) for _ in range(6))})
        for cycles, (due, done) in enumerate(pairwise(marks)):
            source = ThreadSamples(LOOP, [(due, done - due, 0)], done + chance.choice((0, 1000)), cycles)
            late = LateCycles(source, np.array([due]), np.array([done - due]), 0)
            with capped():
                found = explainer.explain(late, Episode(*late.episodes[0].tolist()), True, True)
            assert sum(cause.excess_us for cause in found.causes) <= (done - due) / 1000 + 1e-6
            for steps in (incident.timeline for incident in found.worst):
                assert all(a.start_us + a.length_us <= b.start_us + 1e-6 for a, b in pairwise(steps))
