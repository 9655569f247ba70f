"""A placement as a tuned profile. tuned finds processes by a regular expression on their command lines."""

import re
from pathlib import PurePath

from rtaffinity.config.values import TaskConfig
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.fleet.static import Inexpressible, Rendering, comments, keys_of, require_whole_processes
from rtaffinity.node.memory import Held
from rtaffinity.node.view import View
from rtaffinity.tasks.narrowness import is_narrower
from rtaffinity.tasks.procfs import Procfs

FOLDER = "/etc/tuned/profiles"
ACTIVATION = "add it to the active profile, as in `tuned-adm profile realtime rtaffinity`"
_GLOB_ATOM = re.compile(r"\[(!?)(.[^]]*)]|.", re.DOTALL)


def render(held: Held, view: View) -> Rendering:
    rendering, groups, interrupts = Rendering(held), [], []
    for number, (task, cpus) in enumerate(rendering.placed(view), 1):
        try:
            if task.match.irq:
                interrupts += _interrupts(task, cpus, view, number)
            else:
                groups += _group(task, cpus, view, number)
        except Inexpressible as reason:
            rendering.omissions[task.name] = str(reason)
    if groups or interrupts:
        rendering.files["rtaffinity/tuned.conf"] = [
            *("", "[main]", "summary=CPU placement found by rtaffinity"),
            *(["", "[scheduler]", *groups] if groups else []),
            *interrupts,
        ]
    return rendering


def _group(task: TaskConfig, cpus: frozenset[int], view: View, number: int) -> list[str]:
    require_whole_processes(task, view, "tuned")
    if unknown := keys_of(task.match) - {"exe", "name", "cmdline"}:
        raise Inexpressible(f"tuned cannot choose processes by `{min(unknown)}`")
    pattern = _pattern(task)
    for pid in view.members[task.name].pids:
        if (argv := Procfs().argv(pid)) and not re.search(pattern, " ".join(argv)):
            raise Inexpressible(f"tuned sees only command lines, and that of process {pid} does not show it")
    # Of the rules that match a process, tuned heeds the one with the highest rank.
    rank = sum(is_narrower(task.match, other.match) for other in view.config.tasks)
    return [
        *comments([f"Task {task.name} on CPUs {format_cpu_list(cpus)}. Its policy and priority stay."]),
        f"group.rtaffinity_{number}={rank}:*:*:{sum(1 << cpu for cpu in cpus):x}:{pattern}",
    ]


def _interrupts(task: TaskConfig, cpus: frozenset[int], view: View, number: int) -> list[str]:
    irqs = sorted(view.members[task.name].irqs)
    if not irqs:
        raise Inexpressible("it matches no movable interrupt now")
    return [
        "",
        *comments([f"Task {task.name}. tuned knows interrupts only by number, which a reboot may change."]),
        f"[rtaffinity_irq_{number}]",
        "type=irq",
        f"devices={','.join(f'irq{irq}' for irq in irqs)}",
        f"affinity={format_cpu_list(cpus)}",
    ]


def _pattern(task: TaskConfig) -> str:
    match = task.match
    programs = filter(None, [match.exe and PurePath(match.exe).name, match.name])
    tests = [rf"(?:\S*/)?{_regex(program, any_char='[^ /]')}" for program in programs]
    tests += [f"(?:.*[ /])?{_regex(match.cmdline, any_char='.')}"] if match.cmdline else []
    return "^" + "".join(rf"(?={test}(?:\s|$))" for test in tests)


def _regex(glob: str, any_char: str) -> str:
    def translate(atom: re.Match[str]) -> str:
        if atom[2]:
            return f"[{'^' * bool(atom[1])}{''.join(map(_escaped, atom[2]))}]"
        return {"*": f"{any_char}*", "?": any_char}.get(atom[0]) or _escaped(atom[0])

    return _GLOB_ATOM.sub(translate, glob)


def _escaped(char: str) -> str:
    """By its code: tuned would run `${f:exec:...}`, cut the line at `#` and rewrite `(`."""
    if char.isascii() and (char.isalnum() or char in "_-/"):
        return char
    return rf"\x{ord(char):02x}" if ord(char) < 0x100 else rf"\U{ord(char):08x}"
