import socket
from contextlib import ExitStack

import pytest

from rtaffinity.config.values import Source
from rtaffinity.latency import Sources
from rtaffinity.paths import run_dir
from tests.latency.bench import nobody, task


@pytest.fixture
def opened():
    """Opens sources for the given tasks, until the test ends."""
    with ExitStack() as stack:
        yield lambda *tasks, owners=nobody, **more: stack.enter_context(
            Sources(tasks, run_dir(), owners, **more)
        )


@pytest.fixture
def reported(opened):
    return opened(task("control", Source.REPORTED), owners=lambda pid: frozenset({"control"}))


@pytest.fixture
def path():
    return str(run_dir() / "latency.sock")


@pytest.fixture
def sender():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        yield sender


@pytest.fixture
def plain_socket(path):
    """A socket as systemd passes it, with the host's limit on its queue."""
    run_dir().mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path)
        yield listener
