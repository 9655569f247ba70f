"""Format 1 of what a row holds: JSON, deflated by zlib, whose checksum shows any damage.

Every later release must read this. So each key is spelled out here, where renaming a field cannot change it.
Keys may be added within a format if they are optional; readers pass over keys that they do not know.
"""

import json
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from rtaffinity.model.experience import Experience, Scenario, Tail
from rtaffinity.model.policy import Policy
from rtaffinity.model.problem import Cpu, Interrupts, Kind, Problem, Role, Task
from rtaffinity.model.trial import Trial

_CPU = ("id", "core", "cache", "node", "capacity", "isolated", "reserved")
_TASK = ("name", "role", "deadline_us", "kind", "cpus", "interrupts", "width", "load", "after")
_TRIAL = ("assignment", "latency_us", "cut_short", "starved")
_POLICY = ("clauses", "sentence", "variables", "measured", "excluded", "inferred", "precision")
_TAIL = ("deadline_us", "percentile", "before", "after", "max_before_us", "max_after_us")
_FINDINGS = ("assignment", "met", "latency_us", "baseline_us", "time_s")

FAULTS = (zlib.error, ValueError, KeyError, TypeError, AttributeError)
"""What reading a damaged record raises."""


def pack_scenario(scenario: Scenario) -> bytes:
    problem = scenario.problem
    return _pack(
        cpus=[_fields(cpu, _CPU) for cpu in problem.cpus],
        interrupts=_fields(problem.interrupts, ("critical", "background")),
        tasks=[_fields(task, (*_TASK, "overlaps") if task.overlaps else _TASK) for task in problem.tasks],
        together=problem.together,
        apart=problem.apart,
        hardware=scenario.hardware,
        load=scenario.load,
    )


def unpack_scenario(packed: bytes) -> Scenario:
    data = json.loads(zlib.decompress(packed))
    problem = Problem(
        tuple(Cpu(**_keys(cpu, _CPU)) for cpu in data["cpus"]),
        Interrupts(frozenset(data["interrupts"]["critical"]), frozenset(data["interrupts"]["background"])),
        tuple(map(_task, data["tasks"])),
        tuple(map(tuple, data["together"])),
        tuple(map(tuple, data["apart"])),
    )
    # The store keeps every scenario's load in memory, and they mostly have the same keys.
    return Scenario(problem, data["hardware"], {sys.intern(key): rate for key, rate in data["load"].items()})


def pack_findings(experience: Experience) -> bytes:
    return _pack(
        **_fields(experience, _FINDINGS),
        trials=[_fields(trial, _TRIAL) for trial in experience.trials],
        policy=experience.policy and _fields(experience.policy, _POLICY),
        tails={task: _fields(tail, _TAIL) for task, tail in experience.tails.items()},
    )


def unpack_findings(packed: bytes, scenario: Scenario) -> Experience:
    data = json.loads(zlib.decompress(packed))
    return Experience(
        scenario,
        tuple(Trial(**_keys(trial, _TRIAL)) for trial in data["trials"]),
        data["policy"] and Policy.from_dict(_keys(data["policy"], _POLICY)),
        tails={task: _tail(tail) for task, tail in data["tails"].items()},
        **_keys(data, _FINDINGS),
    )


def _task(data: Mapping[str, Any]) -> Task:
    keys = _keys(data, _TASK)
    keys.update(role=Role(data["role"]), kind=Kind(data["kind"]), after=tuple(data["after"]))
    keys.update((key, frozenset(data[key])) for key in ("cpus", "interrupts") if data[key] is not None)
    return Task(**keys, overlaps=tuple(data.get("overlaps", ())))


def _tail(data: Mapping[str, Any]) -> Tail:
    keys = _keys(data, _TAIL)
    keys.update((key, tuple(map(tuple, data[key]))) for key in ("before", "after"))
    return Tail(**keys)


def _fields(value: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _keys(data: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: data[name] for name in names}


def _pack(**data: object) -> bytes:
    return zlib.compress(json.dumps(data, separators=(",", ":"), default=_plain).encode())


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(value) if isinstance(value, frozenset | set) else value.tolist()  # The rest are NumPy's.
