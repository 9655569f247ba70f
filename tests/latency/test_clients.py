"""The Python client and the C header, held to the same behaviour."""

import ctypes
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rtaffinity.config.values import Source
from rtaffinity.latency import Sources
from rtaffinity.latency.client import Reporter
from rtaffinity.paths import run_dir
from tests.latency.bench import task

CLIENTS = Path(__file__).parents[2] / "clients"
STRICT = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", f"-I{CLIENTS}"]
WRAPPER = """
#include "rtaffinity.h"
static struct rtaffinity reporter;
int open_reporter(const char *task) { return rtaffinity_open(&reporter, task, NULL); }
void record(int64_t ns) { rtaffinity_record(&reporter, ns); }
int flush(void) { return rtaffinity_flush(&reporter); }
int dropped(void) { return (int)reporter.dropped; }
void close_reporter(void) { rtaffinity_close(&reporter); }
"""


class CReporter:
    def __init__(self, library, name):
        self._library, self.flush, self.close = library, library.flush, library.close_reporter
        if library.open_reporter(name.encode()):
            raise ValueError(name)

    def record(self, latency_us):
        self._library.record(ctypes.c_int64(round(latency_us * 1000)))

    @property
    def dropped(self):
        return self._library.dropped()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("client") / "client.so"
    subprocess.run(
        ["cc", *STRICT, "-shared", "-fPIC", "-xc", "-", "-o", built], input=WRAPPER.encode(), check=True
    )
    return built


@pytest.fixture(params=["python", "c"])
def make(request, library):
    return Reporter if request.param == "python" else lambda name: CReporter(ctypes.CDLL(library), name)


@pytest.fixture
def reporter(make):
    reporter = make("control")
    yield reporter
    reporter.close()


def daemon(name="control"):
    return Sources([task(name, Source.REPORTED)], run_dir(), lambda pid: frozenset({name}))


def deliver(reporter, sources, name="control"):
    samples, lost = [], 0
    while True:
        flushed = reporter.flush()
        if batch := sources.read().get(name):
            samples, lost = samples + batch.latency_us.tolist(), lost + batch.lost
        elif flushed:
            return samples, lost


def test_values_arrive_exactly_and_in_few_datagrams(reporter, plain_socket):
    for value in (0, 0.001, 12.5, 1234567.891, -3, 1e15):
        reporter.record(value)
    reporter.flush()
    plain_socket.setblocking(False)
    datagrams = []
    with pytest.raises(BlockingIOError):
        while True:
            datagrams.append(plain_socket.recv(65536))
    assert (
        b"".join(datagrams).split()[1::2] == b"0.000 0.001 12.500 1234567.891 0.000 1000000000000.000".split()
    )
    assert len(datagrams) < 5


def test_what_a_stalled_daemon_did_not_take_is_delivered_or_told_as_lost(reporter, short_queue):
    with daemon() as sources:
        for i in range(30_000):
            reporter.record(i)
        samples, lost = deliver(reporter, sources)
    assert lost == reporter.dropped == 30_000 - len(samples) > 0
    assert samples == sorted(set(samples)) and samples[-1] == 29_999 and sources.rejected == 0


def test_a_restarted_daemon_gets_fresh_samples_only(reporter):
    with daemon() as sources:
        reporter.record(1)
        assert deliver(reporter, sources) == ([1], 0)
    reporter.record(2)
    assert not reporter.flush()
    time.sleep(1.05)
    reporter.record(3)
    with daemon() as sources:
        assert deliver(reporter, sources) == ([3], 0)
    assert reporter.dropped == 1


def test_the_longest_name_works_and_bad_ones_are_refused(make):
    for name in ("", "two\nlines", "x" * 256):
        with pytest.raises(ValueError):
            make(name)
    reporter = make("x" * 255)
    with daemon(name="x" * 255) as sources:
        for _ in range(300):
            reporter.record(1e12)
        assert deliver(reporter, sources, "x" * 255) == ([1e12] * 300, 0)
    reporter.close()


def test_nan_is_a_lost_sample(reported):
    with Reporter("control") as reporter:
        reporter.record(float("nan"))
        assert deliver(reporter, reported) == ([], 1)


def test_the_header_calls_no_allocator(library):
    symbols = subprocess.run(["nm", "-Du", library], capture_output=True, text=True, check=True).stdout
    assert "sendto" in symbols and "alloc" not in symbols


def test_the_python_client_imports_nothing_heavy():
    code = "import sys, rtaffinity.latency.client; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("compiler", [None, "cc -std=c99 -D_POSIX_C_SOURCE=200809L", "c++ -xc++"])
def test_the_examples_report_every_cycle(compiler, reported, tmp_path):
    argv = [sys.executable, CLIENTS / "example.py"]
    if compiler:
        argv = [tmp_path / "example"]
        subprocess.run([*compiler.split(), *STRICT, CLIENTS / "example.c", "-o", *argv], check=True)
    subprocess.run([*argv, "control", "100"], check=True)
    batch = reported.read()["control"]
    assert (len(batch.latency_us), batch.lost) == (100, 0) and batch.latency_us.min() > 0
