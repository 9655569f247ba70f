import secrets

import pytest

from tests.tasks.puppet import Puppet


@pytest.fixture
def tag():
    """A name that no process of a parallel test has."""
    return f"t{secrets.token_hex(3)}"


@pytest.fixture
def puppet():
    started = []

    def start(name="puppet", *arguments):
        started.append(Puppet(*arguments))
        started[-1](f"rename({name!r})")
        return started[-1]

    yield start
    for each in started:
        if each.process.returncode is None:
            each.stop()
