"""A proposal as a commented configuration file."""

import json
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from rtaffinity.cli.setup.proposal import Proposal, Proposed
from rtaffinity.config.units import format_duration
from rtaffinity.config.values import Match, Source
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.errors import Error
from rtaffinity.linux.host import Host
from rtaffinity.linux.procfs import SCHED_DEADLINE
from rtaffinity.model.problem import Role
from rtaffinity.text import printable, show_cpus

_POLICIES = {os.SCHED_FIFO: "fifo", os.SCHED_RR: "rr", SCHED_DEADLINE: "deadline"}
_NICS_SHOWN = 4

_HEAD = """\
# Written by `rtaffinity init` from what was running. As it stands it measures, and moves nothing.
# To use a setting, remove the # before it. `rtaffinity check` shows what each task matches.

# observe: only measure. enforce: also hold a policy. tune: also search while a deadline is missed.
mode: observe

# Where tasks may go. The default is every online CPU.
#cpus: {cpus}

# Naming a task is consent to move it in the modes enforce and tune. Delete those that must stay.
tasks:"""

_NO_LOOP = """
  # No real-time thread was running. Name your own, or run `rtaffinity init --output -` once it runs.
  #my-loop:
  #  match: {unit: robot.service, policy: fifo}
  #  deadline: 250us"""

_TAIL = """
# If a deadline is missed because of programs or interrupts that no task names, a search may keep all of
# them off the critical tasks' CPUs. `rtaffinity check` then shows what that would move.
#shield: true

# A trial may miss deadlines. Before `mode: tune` on a machine that moves, say when that is safe.
#trials:
#  only_if: [/usr/local/bin/arm-is-parked]
#  hours: Mon-Fri 22:00-06:00

# Where to serve Prometheus metrics. No port opens without this key.
#metrics: 127.0.0.1:9798"""


def draft(proposal: Proposal, host: Host, why_no_tracing: str | None) -> str:
    nics = [nic for nic in host.interfaces.values() if nic.driver and nic.up and nic.irqs]
    names = [nic.name for nic in sorted(nics, key=lambda nic: -(nic.packets_hz or 0))][:_NICS_SHOWN]
    lines = [_HEAD.format(cpus=format_cpu_list(cpu.id for cpu in host.cpus))]
    if not any(one.task.role is Role.CRITICAL for one in proposal.tasks):
        lines.append(_NO_LOOP)
    for one in proposal.tasks:
        body = _task(one, names, why_no_tracing)
        lines += ["", *_comments(one.notes), *(f"  {'#' * (not one.is_active)}{line}" for line in body)]
    if proposal.left_out:
        lines += ["", *_comments([f"{proposal.left_out} more programs, less busy, are left out."])]
    for name in names:
        cpus = show_cpus(host.interfaces[name].cpus)
        note = f"{name} interrupts {cpus}. As a task, its interrupts can be moved too."
        label = re.sub(r"\W", "-", name, flags=re.ASCII)
        lines += ["", *_comments([note]), f"  #irq-{label}:", f"  #  match: {{irq: {yaml_scalar(name)}}}"]
    if proposal.together:
        lines += ["", "# LinuxCNC's threads rely on sharing one CPU.", "constraints:"]
        lines += (f"  - together: [{', '.join(group)}]" for group in proposal.together)
    return "\n".join([*lines, _TAIL, ""])


def match_keys(match: Match) -> dict[str, str]:
    """As the configuration spells them."""
    words = {
        "pid": match.pid and str(match.pid),
        **{
            key: getattr(match, key)
            for key in ("pod", "container", "unit", "exe", "name", "cmdline", "thread")
        },
        "policy": _POLICIES.get(match.policy or 0),
        "priority": match.priority and format_cpu_list(match.priority),
    }
    return {key: word for key, word in words.items() if word}


def create(path: Path, text: str) -> None:
    """Fails if anything has that name, be it a link to nowhere or a file made a moment ago."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except PermissionError:
        raise Error(f"no permission to create {path}", "run as root, or give --output FILE") from None
    except FileExistsError:
        raise exists(path) from None
    try:
        with file:
            file.write(text)
    except BaseException:
        path.unlink()
        raise


def exists(path: Path) -> Error:
    return Error(
        f"{path} exists, and init never overwrites a file",
        "move it away, name another with --output FILE, or print the proposal with --output -",
    )


def _task(one: Proposed, nics: list[str], why_no_tracing: str | None) -> Iterator[str]:
    keys = ", ".join(f"{key}: {yaml_scalar(word)}" for key, word in match_keys(one.task.match).items())
    yield f"{one.task.name}:"
    yield f"  match: {{{keys}}}"
    if one.task.role is Role.BACKGROUND:
        return
    yield "  role: critical"
    if why_no_tracing:
        yield f"  latency: reported  # the task must send it: {printable(why_no_tracing)}"
    elif one.task.latency is not Source.RESPONSE:
        yield f"  latency: {one.task.latency}"
    if one.period_us:
        deadline = format_duration(one.period_us / 2).replace(" ", "").replace("µ", "u")
        period = format_duration(one.period_us)
        yield f"  #deadline: {deadline}  # half its period, which looks like {period}"
    else:
        yield "  #deadline: 1ms  # only an example, as it showed no period"
    yield "  #percentile: 99.9  # the share of the cycles that must keep the deadline"
    if nics:
        yield f"  #interface: {yaml_scalar(nics[0])}  # if this carries its traffic"


def _comments(notes: Iterable[str]) -> list[str]:
    return [f"  # {line}" for note in notes for line in textwrap.wrap(printable(note), 100)]


def yaml_scalar(text: str) -> str:
    """JSON's escapes will not do beyond 16 bits: it writes surrogate pairs, which YAML refuses."""
    is_plain = re.fullmatch(r"[\w/][\w/.@-]*", text, re.ASCII) and text.lower() != "null"
    quoted = json.dumps(text, ensure_ascii=False)
    return text if is_plain else "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
