"""Where an instance keeps its files."""

import os
from pathlib import Path

DEFAULT_CONFIG = Path("/etc/rtaffinity/rtaffinity.yaml")


def run_dir() -> Path:
    """Sockets, the writer's lock and undo records: all that must not outlive a boot."""
    return Path(os.environ.get("RTAFFINITY_RUN_DIR") or "/run/rtaffinity")


def state_dir() -> Path:
    """The policy database and what else outlives a boot. It may be on flash, so write seldom."""
    return Path(os.environ.get("RTAFFINITY_STATE_DIR") or "/var/lib/rtaffinity")
