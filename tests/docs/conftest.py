from tests.daemon.conftest import daemon
from tests.tasks.conftest import puppet

__all__ = ["daemon", "puppet"]
