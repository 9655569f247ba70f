"""Causes in words, each with its remedy, and as the data that the socket and `--json` give."""

from collections.abc import Iterable
from typing import Any

from rtaffinity.config.units import format_duration
from rtaffinity.model.causes import (
    A_STOP,
    ON_ITS_CPU,
    PER_CPU_INTERRUPTS,
    Cause,
    CauseKind,
    Findings,
    Incident,
    Step,
)

LIFT_QUOTA = "Lift the CPU quota (cpu.max, CPUQuota= or the container's limit). No placement cures it."


def describe(cause: Cause) -> str:
    """As the end of the sentence `The cycle was late because ...`."""
    on_cpu = "" if cause.cpu is None else f" on CPU {cause.cpu}"
    match cause.kind:
        case CauseKind.THREAD:
            return f"{_who(cause)} ran{on_cpu}" + (f" ({cause.detail})" if cause.detail else "")
        case CauseKind.IRQ | CauseKind.SOFTIRQ:
            noun = "interrupt" if cause.kind is CauseKind.IRQ else "softirq"
            return f"the {noun} {cause.culprit} ran{on_cpu}" if cause.culprit else f"other {noun}s ran"
        case CauseKind.BLOCKED:
            return _describe_wait(cause)
        case CauseKind.THROTTLED:
            return f"{cause.culprit} held it back"
        case CauseKind.FAULTS:
            return f"thread {cause.detail} took page faults" if cause.detail else "it took page faults"
        case CauseKind.OWN:
            return "its own work took longer" + (f", in thread {cause.detail}" if cause.detail else "")
        case CauseKind.TIMER:
            return "timer slack put off its wake-up"
        case CauseKind.IDLE:
            return f"CPU {cause.cpu} had to leave the idle state {cause.culprit}"
        case CauseKind.UNKNOWN:
            return f"time passed{on_cpu} that no event explains"


def remedy(cause: Cause) -> str:
    match cause.kind:
        case CauseKind.THREAD if "not preemptible" in (cause.detail or ""):
            return "Put the two on different CPUs, or boot a kernel that can be preempted (PREEMPT_RT)."
        case CauseKind.THREAD if cause.priority:
            return "Put the two on different CPUs, or give the late thread the higher priority."
        case CauseKind.THREAD:
            return "Put the two on different CPUs, or give the late thread a real-time priority."
        case CauseKind.IRQ if cause.culprit in PER_CPU_INTERRUPTS:
            return (
                "Every CPU has this interrupt, so it cannot be moved. Keep other work off the CPU. "
                "In a virtual machine, the hypervisor may have taken the time."
            )
        case CauseKind.IRQ | CauseKind.SOFTIRQ:
            return "Move that interrupt, or the work that raises it, to another CPU, or move the late thread."
        case CauseKind.BLOCKED if cause.inversion:
            return "Use a mutex with priority inheritance (PTHREAD_PRIO_INHERIT)."
        case CauseKind.BLOCKED if cause.delayed_by and cause.delayed_by[0].kind in ON_ITS_CPU:
            return "Raise the priority of the thread that is waited for, or give it another CPU."
        case CauseKind.BLOCKED if cause.tid:
            return "Shorten the time for which that thread holds the lock, or takes to reply."
        case CauseKind.BLOCKED if cause.culprit == A_STOP:
            return "Find out what stops the process, or attaches to it."
        case CauseKind.BLOCKED if not cause.culprit:
            return "If it hangs, see where it waits: with `gdb -p PID`, or in /proc/TID/stack."
        case CauseKind.BLOCKED:
            return "Take the sleep, or the call that waits for a device, out of the cycle."
        case CauseKind.THROTTLED if "quota" in (cause.culprit or ""):
            return LIFT_QUOTA
        case CauseKind.THROTTLED:
            return (
                "Real-time threads fill this CPU, so the kernel takes some of it for the others. "
                "Move or shorten their work, or lift the limit (sched_rt_runtime_us, or the fair server)."
            )
        case CauseKind.FAULTS:
            return "Lock the memory with mlockall, and allocate and touch it before the loop starts."
        case CauseKind.OWN:
            return "Shorten the work. A placement helps only if a neighbour slows it through the caches."
        case CauseKind.TIMER:
            return "Give the thread a real-time policy, or lower its timer slack (PR_SET_TIMERSLACK)."
        case CauseKind.IDLE:
            return "Keep that CPU out of deep idle states, with its power/pm_qos_resume_latency_us."
        case CauseKind.UNKNOWN:
            return (
                "Look below the scheduler: a hypervisor, firmware, or a driver that turns interrupts off. "
                "`rtla hwnoise` and `rtla timerlat` measure those."
            )


def describe_incident(incident: Incident) -> str:
    took = f"a cycle of {incident.thread} took {format_duration(incident.latency_us)}"
    return f"{took}, because {describe(incident.causes[0])}" if incident.causes else took


def findings_data(findings: Findings) -> dict[str, Any]:
    return {
        "samples": findings.samples,
        "late": findings.late,
        "explained": findings.explained,
        "causes": causes_data(findings.causes),
        "worst": [_incident_data(incident) for incident in findings.worst],
    }


def causes_data(causes: Iterable[Cause]) -> list[dict[str, Any]]:
    causes = list(causes)
    whole_us = sum(cause.excess_us for cause in causes)
    return [
        vars(cause)
        | {
            "share": round(cause.excess_us / whole_us, 4),
            "excess_us": round(cause.excess_us, 1),
            "incidents": round(cause.incidents),
            "mean_us": round(min(cause.excess_us / (cause.incidents or 1), cause.longest_us), 1),
            "longest_us": round(cause.longest_us, 1),
            "description": describe(cause),
            "remedy": remedy(cause),
            "delayed_by": causes_data(cause.delayed_by),
        }
        for cause in causes
    ]


def _incident_data(incident: Incident) -> dict[str, Any]:
    def steps(some: Iterable[Step]) -> list[dict[str, Any]]:
        return [step._asdict() for step in some]

    cpus = {str(cpu): steps(on_cpu) for cpu, on_cpu in sorted(incident.cpus.items())}
    causes, timeline = causes_data(incident.causes), steps(incident.timeline)
    return vars(incident) | {"causes": causes, "timeline": timeline, "cpus": cpus}


def _describe_wait(cause: Cause) -> str:
    if cause.culprit == A_STOP:
        return f"{A_STOP} stopped it"
    if not cause.culprit:
        return "it slept within its cycle, and nothing was seen to wake it"
    if not cause.tid:
        return f"it slept within its cycle, until {cause.culprit} woke it"
    text, delay = f"it waited for {_who(cause)}", next(iter(cause.delayed_by), None)
    if delay and delay.kind is CauseKind.OWN:
        text += ", which was at work"
    elif delay:
        text += f", which was held up because {describe(delay)}"
    return f"of a priority inversion: {text}" if cause.inversion else text


def _who(cause: Cause) -> str:
    if not cause.culprit:
        return "other threads"
    priority = (
        None if cause.priority is None else f"priority {cause.priority}" if cause.priority else "ordinary"
    )
    home = (cause.pod and f"pod {cause.pod}") or (cause.container and f"container {cause.container}")
    pid = f"PID {cause.pid}" if cause.pid else None
    first = (priority, f"started by {cause.started_by}", pid) if cause.started_by else (pid, priority)
    facts = ", ".join(filter(None, (*first, home or cause.unit)))
    return f"{cause.culprit} ({facts})" if facts else cause.culprit
