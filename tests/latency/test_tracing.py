"""Real threads on this kernel. The machine may be busy, so medians are compared with the loops' own."""

import mmap
import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtaffinity.config.values import Source
from rtaffinity.latency.trace import recorder
from rtaffinity.latency.trace.ring import Overflow, Ring, _padded
from rtaffinity.latency.trace.tracer import Tracer
from rtaffinity.linux.procfs import Procfs
from rtaffinity.linux.tracepoints import among, cover
from rtaffinity.model.members import Members, Thread
from tests.latency.bench import build_loop, listen, median, members_of, running, task
from tests.latency.test_process import eventually

PRIORITY = 10


def run_python(prefix, code):
    argv = [*prefix.split(), sys.executable, "-c", code]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]).stdout


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return build_loop(tmp_path_factory.mktemp("loop"))


@pytest.fixture
def trace(root, sole_hog, opened):
    if Path("/proc/self/ns/pid").stat().st_ino != 0xEFFFFFFC:
        pytest.skip("needs the host's PID namespace")
    return lambda source=Source.RESPONSE, period_us=None: opened(task("loop", source, period_us))


@pytest.mark.parametrize("pace", ["absolute", "realtime", "timerfd", "usleep", "rest"])
def test_a_blocking_loop_is_read_within_a_tenth_of_its_own_clock(trace, loop, pace):
    sources = trace()
    with running(loop, pace, 2000, 1.6, 100, 600, priority=PRIORITY) as program:
        sources.follow({"loop": members_of(program.pid)})
        heard = listen(sources, 1.5)["loop"]  # While the period is unclear, samples are held for a second.
        assert median(heard.samples_us) == pytest.approx(median(program.own_samples_us()), rel=0.1)
    assert heard.lost == 0
    assert sources.period_us("loop") == pytest.approx(2800 if pace == "usleep" else 2000, rel=0.1)


def test_an_injected_stall_is_read_at_its_length_with_every_miss(trace, loop):
    sources = trace()
    with running(loop, "absolute", 1000, 0.6, 100, 0, 50_000, priority=PRIORITY) as program:
        sources.follow({"loop": members_of(program.pid)})
        samples_us, own_us = np.array(listen(sources, 0.8)["loop"].samples_us), program.own_samples_us()
    assert samples_us.max() == pytest.approx(own_us.max(), rel=0.1)
    assert np.sum(samples_us > 20_000) == pytest.approx(np.sum(own_us > 20_000), abs=2)


@pytest.mark.parametrize("source", [Source.RESPONSE, Source.WAKEUP])
def test_stock_cyclictest_is_seen_behind_a_load_and_free_of_it(trace, loop, source):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    sources = trace(source)
    argv = ("cyclictest", "--default-system", "-q", "-D5", f"-p{PRIORITY - 2}", f"-a{cpus[0]}")
    with running(*argv) as cyclictest:
        worker = eventually(
            lambda: [t for t in members_of(cyclictest.pid).threads if t.policy and t.tid != t.pid]
        )
        sources.follow({"loop": members_of(cyclictest.pid)})
        with running(loop, "absolute", 10_000, 3, 3000, priority=PRIORITY - 1, cpu=cpus[0]):
            behind = np.array(listen(sources, 0.6)["loop"].samples_us)
        free = np.array(listen(sources, 0.5)["loop"].samples_us)
    assert len(worker) == 1 and sources.period_us("loop") == 1000
    assert np.sum(behind > 1500) > 20 and median(free) < 500


@pytest.mark.parametrize("pace", ["absolute", "timerfd", "usleep"])
def test_a_stopped_loop_is_stalled_and_then_gives_the_whole_length(trace, loop, pace):
    with (
        closing(Tracer([task("loop", Source.RESPONSE)])) as tracer,
        running(loop, pace, 1000, 9, 10, priority=PRIORITY) as program,
    ):
        tracer.follow({"loop": members_of(program.pid)})
        eventually(lambda: (tracer.read(), tracer.period_us("loop"))[1])
        program.process.send_signal(signal.SIGSTOP)
        eventually(lambda: (tracer.read(), tracer.stalls_us()["loop"] > 300_000)[1])
        stall_us = tracer.stalls_us()["loop"]
        program.process.send_signal(signal.SIGCONT)
        assert eventually(lambda: (batch := tracer.read().get("loop")) and batch.latency_us.max() > stall_us)
        assert eventually(lambda: (tracer.read(), tracer.stalls_us()["loop"] < stall_us)[1])


def test_a_thread_born_later_is_followed_with_no_gap_for_the_others(trace, loop):
    sources = trace()
    with running(loop, "absolute", 1000, 5, 10, priority=PRIORITY) as first:
        sources.follow({"loop": members_of(first.pid)})
        listen(sources, 0.5)
        with running(loop, "absolute", 5000, 5, 0, 3000, priority=PRIORITY) as second:
            started_s = time.monotonic()
            sources.follow({"loop": members_of(first.pid, second.pid)})
            heard = listen(sources, 0.6)["loop"]
            elapsed_ms = 1000 * (time.monotonic() - started_s)
    assert len(heard.samples_us) == pytest.approx(1.2 * elapsed_ms, rel=0.1) and heard.lost == 0
    assert np.mean(np.array(heard.samples_us) > 3000) > 0.1


def test_an_overflow_is_told_and_the_rings_grow(trace, loop, monkeypatch):
    monkeypatch.setattr(recorder, "_FIRST_BYTES_IN_ALL", 0)
    sources = trace()
    with running(loop, "absolute", 500, 5, 0, priority=PRIORITY, cpu=min(os.sched_getaffinity(0))) as program:
        sources.follow({"loop": members_of(program.pid)})
        time.sleep(0.4)
        assert sources.read()["loop"].lost
        listen(sources, 0.2)
        time.sleep(0.4)
        batch = sources.read()["loop"]
    assert batch.lost == 0 and len(batch.latency_us) > 700


@pytest.mark.parametrize("period_us", [None, 1000])
def test_a_thread_that_never_slept_is_explained_or_misses_its_period(trace, period_us):
    sources = trace(period_us=period_us)
    with running("sh", "-c", "while :; do :; done") as program:
        time.sleep(0.1)
        sources.follow({"loop": members_of(program.pid)})
        if period_us:
            assert eventually(sources.read)["loop"].latency_us.min() > 100_000
        else:
            assert "never sleeps" in eventually(lambda: (sources.read(), sources.failures())[1])["loop"]


def test_the_longest_filter_is_accepted_and_too_many_threads_are_explained(trace):
    sources = trace()
    beyond_any_pid = [Thread(5_000_000 + 10 * (i // 2) + i % 2, 0, 0, "absent") for i in range(1025)]
    sources.follow({"loop": Members(frozenset(beyond_any_pid[:1024]))})
    assert (sources.read(), sources.failures()) == ({}, {})
    sources.follow({"loop": Members(frozenset(beyond_any_pid))})
    assert "over 1024 threads" in sources.failures()["loop"]


@given(st.sets(st.integers(1, 1 << 22), max_size=300))
def test_filters_cover_every_thread_and_fit_a_page(tids):
    ranges = cover(tids)
    assert all(any(tid in ids for ids in ranges) for tid in tids)
    assert len(among("prev_pid", ranges)) < 2000
    assert len(tids) > 32 or sum(map(len, ranges)) == len(tids)


def test_a_limit_on_locked_memory_makes_the_rings_smaller(trace):
    code = """if True:
        from tests.latency.bench import *
        with Sources([task("loop", Source.WAKEUP)], Path(), nobody) as sources:
            sources.follow({"loop": members_of(os.getpid())})
            print(bool(listen(sources, 0.4)["loop"].samples_us), sources.failures())"""
    assert run_python("prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock", code) == "True {}\n"


@pytest.mark.parametrize(
    ("prefix", "remedy"),
    [
        ("setpriv --bounding-set=-sys_admin,-perfmon", "CAP_SYS_ADMIN"),
        ("unshare --pid --fork", "--pid=host"),
    ],
)
def test_what_forbids_tracing_is_named_with_a_remedy(root, prefix, remedy):
    code = """if True:
        from tests.latency.bench import *
        from rtaffinity.errors import Error
        try:
            Sources([task("loop", Source.RESPONSE)], Path(), nobody).__enter__()
        except Error as error:
            print(error.remedy)"""
    assert remedy in run_python(prefix, code)


def test_a_kernel_without_pid_namespaces_has_the_hosts_ids(tmp_path):
    assert Procfs(tmp_path).has_hosts_ids()


@pytest.mark.parametrize("kernel_bits", [32, 64])
def test_a_ring_is_read_past_its_fourth_gigabyte(kernel_bits):
    """Plain memory stands in for the kernel's, whose head is an unsigned long."""
    page, records = mmap.PAGESIZE, [struct.pack("=I2xHQ", 9, 16, number) for number in range(2)]
    ring = Ring.__new__(Ring)
    ring.size, ring._tail, ring._memory = page, 2**32 - 16, mmap.mmap(-1, 2 * page)
    ring._has_registers = False
    ring._control = memoryview(ring._memory).cast("Q")
    ring._memory[-16:], ring._memory[page : page + 16] = records
    ring._memory[1024:1032] = struct.pack("=Q", (2**32 + 16) % 2**kernel_bits)
    assert (ring.take(), ring.take()) == (b"".join(records), b"")
    ring.close()


def test_the_record_of_a_kernel_thread_is_padded_to_one_with_registers():
    short, long = (struct.pack("=I2xH", 9, size).ljust(size, b"x") for size in (16, 32))
    assert _padded(long + short + long, 32) == long + short + bytes(16) + long
    with pytest.raises(Overflow):
        _padded(short + struct.pack("=I2xHQ", 2, 16, 0), 32)  # PERF_RECORD_LOST
