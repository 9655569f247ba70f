import pytest

from rtaffinity.linux.findings import Severity, check_host
from tests.host.trees import CPU, write

CLOCKSOURCE = "sys/devices/system/clocksource/clocksource0/current_clocksource"
FIT = {
    CLOCKSOURCE: "tsc",
    f"{CPU}/online": "0-1",
    "proc/sys/kernel/version": "#1 SMP PREEMPT_RT Debian",
    "proc/sys/kernel/osrelease": "6.1",
    "proc/sys/kernel/sched_rt_runtime_us": -1,
    "proc/sys/kernel/sched_rt_period_us": 1000000,
    "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0",
    "proc/filesystems": "nodev\ttracefs",
    "sys/fs/cgroup/cgroup.controllers": "cpuset cpu",
    f"{CPU}/cpu1/cpufreq/scaling_governor": "performance",
    f"{CPU}/cpu1/cpuidle/state1/latency": 2,
}
THROTTLED = {"proc/sys/kernel/sched_rt_runtime_us": 950000}
LINUX_6_12 = {"proc/sys/kernel/osrelease": "6.12.9-rt"}
FAIR_SERVER = "sys/kernel/debug/sched/fair_server"
NO_FAIR_SERVER = LINUX_6_12 | {f"{FAIR_SERVER}/cpu{cpu}/runtime": 0 for cpu in (0, 1)}
GROUPED = {"boot/config-6.12.9-rt": "CONFIG_RT_GROUP_SCHED=y"}
DEEP_SLEEP = {f"{CPU}/cpu1/cpuidle/state2/latency": 133, f"{CPU}/cpu1/cpuidle/state2/name": "C6"}
IRQBALANCE = {"proc/7/task/7/comm": "irqbalance", "proc/7/cmdline": "irqbalance\0--foreground\0-i\x0030\0"}
TUNED = {
    "proc/8/task/8/comm": "tuned",
    "proc/8/cmdline": "python3\0tuned",
    "etc/tuned/active_profile": "realtime",
}
PLUGINS = "usr/lib/python3/dist-packages/tuned/plugins"
NEW_TUNED = TUNED | {f"{PLUGINS}/plugin_scheduler.py": "irq_process", f"{PLUGINS}/plugin_irq.py": ""}


def faults(root, files, **options):
    findings = check_host(write(root, FIT | files), **{"irqs": {30, 31}} | options)
    assert all((finding.remedy is None) == (finding.level is Severity.OK) for finding in findings)
    return {finding.topic: f"{finding.message}\n{finding.remedy}" for finding in findings if finding.remedy}


@pytest.mark.parametrize(
    ("files", "topic", "words"),
    [
        (
            {"proc/sys/kernel/version": "#1 PREEMPT_DYNAMIC", "proc/cmdline": "preempt=none"},
            "preemption",
            "is none",
        ),
        ({"sys/fs/cgroup/cgroup.controllers": "cpu"}, "cpusets", "CONFIG_CPUSETS"),
        ({"proc/mounts": "cgroup /sys/fs/cgroup/cpuset cgroup ro,cpuset 0 0"}, "cpusets", "read-only"),
        ({"proc/filesystems": "ext4"}, "tracing", "CONFIG_FTRACE"),
        ({"sys/kernel/security/lockdown": "none [confidentiality]"}, "tracing", "lockdown"),
        (THROTTLED, "rt-throttling", "50 ms in every 1000 ms"),
        (LINUX_6_12, "rt-throttling", "CPU 0-1 can be stopped for 50 ms in every 1000 ms by the kernel's"),
        (
            NO_FAIR_SERVER | {f"{FAIR_SERVER}/cpu1/runtime": 10**7},
            "rt-throttling",
            "CPU 1 can be stopped for 10",
        ),
        (NO_FAIR_SERVER | THROTTLED | GROUPED, "rt-throttling", "sched_rt_runtime_us=-1"),
        ({f"{CPU}/cpu1/cpufreq/scaling_governor": "schedutil"}, "governor", "cpupower -c 1 frequency-set"),
        ({CLOCKSOURCE: "hpet"}, "clocksource", "hpet is slow to read"),
        ({CLOCKSOURCE: "acpi_pm"}, "clocksource", "acpi_pm is slow to read"),
        (DEEP_SLEEP, "idle-states", "133 µs to leave (C6)"),
        (IRQBALANCE, "irqbalance", '/etc/default/irqbalance:\nIRQBALANCE_ARGS="-i 30 --banirq=31"\n'),
        (TUNED, "tuned", "[scheduler]\nenabled=false\nthen run:\ntuned-adm profile realtime rtaffinity-irqs"),
        (NEW_TUNED, "tuned", "irq_process=false\n[irq]\ndevices=*,!irq30,!irq31\n"),
    ],
)
def test_each_fault_is_found_alone(tmp_path, files, topic, words):
    found = faults(tmp_path, files)
    assert list(found) == [topic]
    assert words in found[topic]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({}, {}),
        (NO_FAIR_SERVER | THROTTLED, {}),
        (DEEP_SLEEP, {"cpus": [0]}),
        (DEEP_SLEEP | {f"{CPU}/cpu1/cpuidle/state2/disable": 1}, {}),
        (DEEP_SLEEP | {f"{CPU}/cpu1/power/pm_qos_resume_latency_us": "n/a"}, {}),
        (DEEP_SLEEP | {"dev/cpu_dma_latency": "\0\0\0\0"}, {}),
        (IRQBALANCE, {"irqs": [30]}),
        (
            TUNED
            | {
                "etc/tuned/active_profile": "realtime rtaffinity-irqs",
                "etc/tuned/rtaffinity-irqs/tuned.conf": "[scheduler]\nenabled=false",
            },
            {},
        ),
    ],
)
def test_a_fit_or_mended_host_has_no_fault(tmp_path, files, options):
    assert faults(tmp_path, files, **options) == {}


@pytest.mark.parametrize(
    "files",
    [
        {"proc/mounts": "cgroup /cg cgroup rw,cpu,cpuset 0 0", "cg/system.slice/cpu.rt_runtime_us": 0},
        {"boot/config-6.1": "CONFIG_RT_GROUP_SCHED=y", "sys/fs/cgroup/cgroup.subtree_control": "cpu"},
    ],
)
def test_group_scheduling_bites_only_with_throttling(tmp_path, files):
    assert faults(tmp_path, files) == {}
    assert "refused SCHED_FIFO" in faults(tmp_path, files | THROTTLED)["rt-group-scheduling"]
