"""Checks whether the host is fit for real-time work and for rtaffinity. They only read."""

import gzip
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rtaffinity.cpulist import format_cpu_list
from rtaffinity.linux.files import kernel_release, names_in, read, read_number
from rtaffinity.linux.procfs import Procfs
from rtaffinity.linux.topology import CPUS, read_idle_states, read_online
from rtaffinity.linux.tracepoints import TRACEFS
from rtaffinity.model.settings import IDLE_LATENCY_US
from rtaffinity.text import first_of

_TUNED_PROFILE = "rtaffinity-irqs"
_BANNED_IRQ = re.compile(r"(?<!\S)(?:--banirq[= ]|-i ?)([0-9]{1,10})(?!\S)")


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Latency suffers, or trials do."""
    ERROR = "error"
    """A part of rtaffinity cannot work."""


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Severity
    message: str
    remedy: str | None = None
    """Set unless the level is OK. Its further lines are to be typed or pasted as they stand."""


def check_host(
    root: Path = Path("/"),
    *,
    cpus: Collection[int] | None = None,
    irqs: Collection[int] = (),
    needs_tracing: bool = True,
) -> list[Finding]:
    """One finding for each topic, good or bad.

    `cpus` are those that tasks may use, by default all; `irqs` those that should stay where they are.
    """
    online = read_online(root)
    usable = sorted(online if cpus is None else online.intersection(cpus))
    return [
        _preemption(root),
        _cpusets(root),
        _tracing(root, Severity.ERROR if needs_tracing else Severity.WARNING),
        _throttling(root, usable),
        _group_scheduling(root),
        _governor(root, usable),
        _idle_states(root, usable),
        _clocksource(root),
        *_irq_daemons(root, irqs),
    ]


def _preemption(root: Path) -> Finding:
    version = read(root / "proc/sys/kernel/version") or read(root / "proc/version")
    if read(root / "sys/kernel/realtime") == "1" or re.search(r"\bPREEMPT[_ ]RT\b", version):
        return Finding("preemption", Severity.OK, "PREEMPT_RT")
    remedy = "boot a PREEMPT_RT kernel (on Debian, linux-image-rt-amd64 or linux-image-rt-arm64)"
    model = "full" if re.search(r"\bPREEMPT\b", version) else "none or voluntary"
    if "PREEMPT_DYNAMIC" in version:
        chosen = re.findall(r"\((\w+)\)", read(root / "sys/kernel/debug/sched/preempt"))
        chosen = chosen or re.findall(r"(?<!\S)preempt=(\w+)", read(root / "proc/cmdline"))
        model = chosen[-1] if chosen else "dynamic"
        if model != "full":
            remedy += ", or at least add preempt=full to the kernel's command line"
    message = f"the kernel is not PREEMPT_RT (its model is {model}), so it can hold up a task on any CPU"
    return Finding("preemption", Severity.WARNING, message, remedy)


def _cgroup_mount(root: Path, controller: str) -> tuple[Path, int, bool] | None:
    """Where a controller is mounted, its cgroup version, and whether the mount is writable."""
    for mount in re.finditer(r"^\S+ /(\S*) (cgroup2?) (\S+)", read(root / "proc/mounts"), re.MULTILINE):
        folder, version, options = root / mount[1], 2 if mount[2] == "cgroup2" else 1, mount[3].split(",")
        if controller in (read(folder / "cgroup.controllers").split() if version == 2 else options):
            return folder, version, "ro" not in options
    return None


def _cpusets(root: Path) -> Finding:
    mount = _cgroup_mount(root, "cpuset")
    if not mount:
        disabled = re.search(r"(?<!\S)cgroup_disable=\S*\bcpuset\b", read(root / "proc/cmdline"))
        remedy = (
            "take cpuset out of cgroup_disable= on the kernel's command line"
            if disabled
            else "boot a kernel with CONFIG_CPUSETS and mount cgroup2 on /sys/fs/cgroup"
        )
        return Finding(
            "cpusets", Severity.ERROR, "no mounted cgroup hierarchy has the cpuset controller", remedy
        )
    _, version, writable = mount
    if not writable:
        remedy = "run rtaffinity on the host, not in a container or under ProtectControlGroups"
        return Finding("cpusets", Severity.ERROR, "the cpuset hierarchy is mounted read-only", remedy)
    return Finding("cpusets", Severity.OK, f"cgroup v{version}")


def _tracing(root: Path, level: Severity) -> Finding:
    tracefs = root / TRACEFS
    otherwise = "or use `latency: reported` or a command"
    if "[confidentiality]" in read(root / "sys/kernel/security/lockdown"):
        remedy = f"boot with lockdown=integrity, {otherwise}"
        return Finding("tracing", level, "kernel lockdown forbids tracing", remedy)
    lacks_events = bool(names_in(tracefs)) and "sched_waking" not in names_in(tracefs / "events/sched")
    if lacks_events or "tracefs" not in read(root / "proc/filesystems").split():
        remedy = f"boot a kernel with CONFIG_FTRACE and CONFIG_EVENT_TRACING, {otherwise}"
        return Finding("tracing", level, "the kernel has no scheduler tracepoints", remedy)
    return Finding("tracing", Severity.OK, "the kernel has tracefs")


def _throttling(root: Path, cpus: Collection[int]) -> Finding:
    runtime_us = read_number(root / "proc/sys/kernel/sched_rt_runtime_us")
    period_us = read_number(root / "proc/sys/kernel/sched_rt_period_us")
    if runtime_us is None or period_us is None:
        return Finding("rt-throttling", Severity.WARNING, "its settings cannot be read", "mount all of /proc")
    # From Linux 6.12 these throttle only with CONFIG_RT_GROUP_SCHED. The fair server always acts.
    has_fair_server = kernel_release(root) >= (6, 12)
    if 0 <= runtime_us < period_us and (not has_fair_server or _groups_real_time_threads(root)):
        return Finding(
            "rt-throttling",
            Severity.WARNING,
            f"real-time threads that fill a CPU can be stopped for {(period_us - runtime_us) / 1000:g} ms "
            f"in every {period_us / 1000:g} ms",
            "if none of them can spin for ever, turn it off, and keep it off in /etc/sysctl.d:\n"
            "sysctl kernel.sched_rt_runtime_us=-1",
        )
    return _fair_server(root, cpus) if has_fair_server else Finding("rt-throttling", Severity.OK, "off")


def _fair_server(root: Path, cpus: Collection[int]) -> Finding:
    """Without debugfs its settings cannot be read, and the kernel's defaults are assumed."""
    folder = "sys/kernel/debug/sched/fair_server"
    runtimes_ns = {cpu: read_number(root / folder / f"cpu{cpu}/runtime") for cpu in cpus}
    serving = {cpu: ns or 50_000_000 for cpu, ns in runtimes_ns.items() if ns != 0}
    if not serving:
        return Finding("rt-throttling", Severity.OK, "off, and so is the fair server")
    worst = max(serving, key=serving.__getitem__)
    period_ns = read_number(root / folder / f"cpu{worst}/period") or 10**9
    return Finding(
        "rt-throttling",
        Severity.WARNING,
        f"real-time threads that starve an ordinary one on CPU {format_cpu_list(serving)} can be stopped "
        f"for {serving[worst] / 1e6:g} ms in every {period_ns / 1e6:g} ms by the kernel's fair server",
        "if one fills its CPU, keep ordinary threads off that CPU N, or run this at each boot:\n"
        f"echo 0 > /{folder}/cpuN/runtime",
    )


def _group_scheduling(root: Path) -> Finding:
    topic = "rt-group-scheduling"
    mount = _cgroup_mount(root, "cpu")
    # The kernel ignores the groups' budgets while throttling is off.
    if not mount or read_number(root / "proc/sys/kernel/sched_rt_runtime_us") == -1:
        return Finding(topic, Severity.OK, "not in force")
    folder, version, _ = mount
    remedy = "boot a kernel without CONFIG_RT_GROUP_SCHED, or run:\nsysctl kernel.sched_rt_runtime_us=-1"
    if version == 2:
        if "cpu" in read(folder / "cgroup.subtree_control").split() and _groups_real_time_threads(root):
            message = (
                "with CONFIG_RT_GROUP_SCHED and the cpu controller on, even root can be refused SCHED_FIFO"
            )
            return Finding(topic, Severity.WARNING, message, remedy)
        return Finding(topic, Severity.OK, "not in force")
    own = re.findall(r"^\d+:(?:\w+,)*cpu(?:,\w+)*:/(.+)$", read(root / "proc/self/cgroup"), re.MULTILINE)
    groups = dict.fromkeys([*own, *names_in(folder)])
    if barred := [group for group in groups if read(folder / group / "cpu.rt_runtime_us") == "0"]:
        named = first_of(barred, 3)
        message = f"cpu.rt_runtime_us is 0 in {named}, so even root is refused SCHED_FIFO there"
        return Finding(topic, Severity.WARNING, message, f"give the group and its parents a budget, {remedy}")
    return Finding(topic, Severity.OK, "no top-level cgroup lacks a real-time budget")


def _groups_real_time_threads(root: Path) -> bool:
    if (mount := _cgroup_mount(root, "cpu")) and (mount[0] / "cpu.rt_runtime_us").exists():
        return True
    config = read(root / f"boot/config-{read(root / 'proc/sys/kernel/osrelease')}")
    if not config and (root / "proc/config.gz").exists():
        config = gzip.decompress((root / "proc/config.gz").read_bytes()).decode()
    settings = config.splitlines()
    default = "0" if "CONFIG_RT_GROUP_SCHED_DEFAULT_DISABLED=y" in settings else "1"
    chosen = re.findall(r"(?<!\S)rt_group_sched=([01])", read(root / "proc/cmdline")) or [default]
    return "CONFIG_RT_GROUP_SCHED=y" in settings and chosen[-1] == "1"


def _governor(root: Path, cpus: Collection[int]) -> Finding:
    scaling = defaultdict(list)
    for cpu in cpus:
        folder = root / CPUS / f"cpu{cpu}/cpufreq"
        governor = read(folder / "scaling_governor")
        lowest_khz = read(folder / "scaling_min_freq")
        pinned = lowest_khz and lowest_khz == read(folder / "scaling_max_freq")
        if governor not in ("", "performance", "userspace") and not pinned:
            scaling[governor].append(cpu)
    if not scaling:
        return Finding("governor", Severity.OK, "no governor changes the CPUs' frequency with the load")
    governors = " and ".join(f"{name} on CPU {format_cpu_list(group)}" for name, group in scaling.items())
    affected = format_cpu_list(cpu for group in scaling.values() for cpu in group)
    return Finding(
        "governor",
        Severity.WARNING,
        f"the frequency, and so the latency, changes with the load: {governors}",
        f"run this at each boot:\ncpupower -c {affected} frequency-set -g performance",
    )


def _clocksource(root: Path) -> Finding:
    name = read(root / "sys/devices/system/clocksource/clocksource0/current_clocksource")
    if name not in ("hpet", "acpi_pm"):  # Linux falls back on these when it distrusts the TSC.
        return Finding("clocksource", Severity.OK, name or "it cannot be read")
    return Finding(
        "clocksource",
        Severity.WARNING,
        f"{name} is slow to read, which delays every timer and every traced event",
        "see why the TSC is not in use:\ndmesg | grep -iE 'tsc|clocksource'",
    )


def _idle_states(root: Path, cpus: Collection[int]) -> Finding:
    slowest: dict[int, tuple[int, str]] = {}
    overall_limit_us = _wake_up_limit_us(root)
    for cpu in cpus:
        own_limit = read(root / CPUS / f"cpu{cpu}/power/pm_qos_resume_latency_us")
        # Here 0 means no limit, and n/a that no latency is acceptable.
        own_limit_us = 0 if own_limit == "n/a" else int(own_limit or 0) or overall_limit_us
        for state in read_idle_states(root, cpu):
            if state.is_enabled and IDLE_LATENCY_US < state.exit_us <= min(own_limit_us, overall_limit_us):
                slowest[cpu] = max(slowest.get(cpu, (0, "")), (state.exit_us, state.name))
    if not slowest:
        return Finding("idle-states", Severity.OK, f"none in use takes over {IDLE_LATENCY_US} µs to leave")
    exit_us, name = max(slowest.values())
    affected = format_cpu_list(slowest)
    return Finding(
        "idle-states",
        Severity.WARNING,
        f"CPU {affected} may sleep in states that take up to {exit_us} µs to leave ({name})",
        f"run this at each boot:\ncpupower -c {affected} idle-set -D {IDLE_LATENCY_US + 1}",
    )


def _wake_up_limit_us(root: Path) -> int:
    """The limit that a program such as cyclictest or tuned holds. Opening the file requests none."""
    try:
        with (root / "dev/cpu_dma_latency").open("rb", buffering=0) as file:
            limit_us: int = memoryview(file.read(4)).cast("i")[0]
            return limit_us
    except OSError:
        return 2**31


def _irq_daemons(root: Path, irqs: Collection[int]) -> Iterator[Finding]:
    """Other daemons that move interrupts. The remedies make them leave ours alone."""
    procfs, checks = Procfs(root), {"irqbalance": _check_irqbalance, "tuned": _check_tuned}
    # A zombie has a name, but no command line.
    pids = {name: p for p in procfs.pids() if (name := procfs.name(p, p)) in checks and procfs.argv(p)}
    for name, check in checks.items():
        yield check(root, pids[name], irqs) if name in pids else Finding(name, Severity.OK, "not running")


def _check_irqbalance(root: Path, pid: int, irqs: Collection[int]) -> Finding:
    arguments = read(root / f"proc/{pid}/cmdline").rstrip("\0").split("\0")[1:]
    exposed = sorted(set(irqs) - set(map(int, _BANNED_IRQ.findall(" ".join(arguments)))))
    if irqs and not exposed:
        return Finding("irqbalance", Severity.OK, f"running, and leaves IRQ {format_cpu_list(irqs)} alone")
    remedy = "stop it:\nsystemctl disable --now irqbalance"
    if exposed:
        file = f"etc/{'sysconfig' if (root / 'etc/sysconfig/irqbalance').exists() else 'default'}/irqbalance"
        kept = [argument for argument in arguments if argument not in ("--foreground", "-f")]
        line = re.sub(r'(["\\$`])', r"\\\1", " ".join([*kept, *(f"--banirq={irq}" for irq in exposed)]))
        remedy = (
            f'put this line in /{file}:\nIRQBALANCE_ARGS="{line}"\nthen run:\nsystemctl restart irqbalance\n'
            f"IRQ numbers may change at a boot, so it is surer to {remedy}"
        )
    return Finding(
        "irqbalance", Severity.WARNING, f"running as process {pid}, and may move {_name(exposed)}", remedy
    )


def _check_tuned(root: Path, pid: int, irqs: Collection[int]) -> Finding:
    profiles = re.findall(r"[\w.+-]+", read(root / "etc/tuned/active_profile"))
    if not profiles:
        return Finding("tuned", Severity.OK, "running with no profile")
    folder = "etc/tuned/profiles" if (root / "etc/tuned/profiles").is_dir() else "etc/tuned"
    file = f"{folder}/{_TUNED_PROFILE}/tuned.conf"
    lines = _tuned_lines(root, irqs)
    if profiles[-1] == _TUNED_PROFILE and read(root / file).split() == lines:
        return Finding("tuned", Severity.OK, f"running, and leaves {_name(irqs)} alone")
    others = " ".join(profile for profile in profiles if profile != _TUNED_PROFILE)
    activate = f"tuned-adm profile {others} {_TUNED_PROFILE}"
    remedy = "\n".join([f"put these lines in /{file}:", *lines, "then run:", activate])
    message = f"running as process {pid} with {' '.join(profiles)}, and may move threads and {_name(irqs)}"
    return Finding("tuned", Severity.WARNING, message, remedy)


def _tuned_lines(root: Path, irqs: Collection[int]) -> list[str]:
    """A profile to lay over the active ones. Old versions can only have the whole plugin turned off."""
    plugins = next(root.glob("usr/lib/python3*/*-packages/tuned/plugins"), None)
    if not plugins or "irq_process" not in read(plugins / "plugin_scheduler.py"):
        return ["[scheduler]", "enabled=false"]
    lines = ["[scheduler]", "irq_process=false"]
    if (plugins / "plugin_irq.py").exists():
        spared = ",".join(f"!irq{irq}" for irq in sorted(irqs))
        lines += ["[irq]", f"devices=*,{spared}" if irqs else "enabled=false"]
    return lines


def _name(irqs: Collection[int]) -> str:
    return f"IRQ {format_cpu_list(irqs)}" if irqs else "interrupts"
