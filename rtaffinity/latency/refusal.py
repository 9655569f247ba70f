"""Why even root may be refused a real-time policy, which leaves many a measuring thread with no samples."""

from contextlib import suppress
from pathlib import Path


def realtime_refusal(pid: int, root: Path = Path("/")) -> str | None:
    """The cause, if the process's cgroup has no real-time budget. Only cgroup v1 has such budgets."""
    with suppress(OSError):
        for line in (root / f"proc/{pid}/cgroup").read_text(errors="surrogateescape").splitlines():
            _, _, rest = line.partition(":")
            controllers, _, cgroup = rest.partition(":")
            if "cpu" in controllers.split(","):
                budget = root / "sys/fs/cgroup" / controllers / cgroup.lstrip("/") / "cpu.rt_runtime_us"
                if budget.read_text().strip() == "0":
                    return (
                        f"it cannot get SCHED_FIFO because cpu.rt_runtime_us is 0 in the cgroup {cgroup!r}; "
                        "give that cgroup a real-time budget"
                    )
    return None
