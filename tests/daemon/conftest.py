import pytest

from tests.daemon.running import Daemon


@pytest.fixture
def daemon(scene):
    """The real daemon on `scene`. Start the tasks and configure, then call `daemon.start()`."""
    daemon = Daemon(scene)
    yield daemon
    daemon.stop()
    assert "Traceback" not in daemon.log, daemon.log
    assert "got no answer" not in daemon.log, daemon.log
