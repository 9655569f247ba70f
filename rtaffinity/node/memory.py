"""What a node must remember across restarts and reboots: the accepted placement, a pause, a miss.

Each note is a file in the run directory, copied to the state directory so that it outlives a reboot.
The first is the truth while it exists, so a read-only or full state directory loses nothing until then.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from rtaffinity.model.experience import Experience
from rtaffinity.model.load import Load
from rtaffinity.model.problem import Assignment, Placement
from rtaffinity.policy import Policy

FORMAT = 1
T = TypeVar("T")


@dataclass(frozen=True)
class Miss:
    """Deadlines were missed under this load while no trial was allowed."""

    load: Load
    is_hidden: bool = False
    """The load looked the same when trials were allowed again, so only a closed gate shows its return."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Miss":
        return cls({key: float(rate) for key, rate in data["load"].items()}, bool(data["is_hidden"]))


@dataclass(frozen=True)
class Held:
    """The accepted placement, and what is known of it."""

    assignment: Assignment
    placement: Placement
    hardware: Mapping[str, str]
    widths: Mapping[str, int]
    """As wide as each task was meant to be, which a constraint may have prevented."""
    policy: Policy | None = None
    met: bool = True
    experience_id: int | None = None
    unverified: Miss | None = None
    """The miss that it is meant to cure, until it has held under that load."""

    @classmethod
    def of(cls, experience: Experience) -> "Held":
        problem, assignment = experience.scenario.problem, experience.assignment
        assert assignment
        widths = {task.name: task.width for task in problem.tasks}
        hardware, placement = experience.scenario.hardware, problem.placement(assignment)
        return cls(assignment, placement, hardware, widths, experience.policy, experience.met, experience.id)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"placement": {task: sorted(cpus) for task, cpus in self.placement.items()}}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Held":
        return cls(
            {task: int(cpu) for task, cpu in data["assignment"].items()},
            {task: frozenset(map(int, cpus)) for task, cpus in data["placement"].items()},
            dict(data["hardware"]),
            {task: int(width) for task, width in data["widths"].items()},
            data["policy"] and Policy.from_dict(data["policy"]),
            bool(data["met"]),
            data["experience_id"],
            data["unverified"] and Miss.from_dict(data["unverified"]),
        )


def describe_policy(held: Held | None) -> dict[str, Any]:
    """What `rtaffinity policy` shows, with a daemon or without."""
    policy = held and held.policy
    return {
        "policy": list(policy.clauses) if policy else [],
        "sentence": policy and policy.sentence,
        "evidence": policy and policy.evidence,
        "assignment": held and held.assignment,
        "placement": held and held.to_dict()["placement"],
        "met": held and held.met,
        "verified": held and not held.unverified,
    }


class Memory:
    def __init__(self, run_dir: Path, state_dir: Path, warn: Callable[[str], None]) -> None:
        self._run_dir, self._state_dir, self._warn = run_dir, state_dir, warn
        self._unsaved: dict[str, str] = {}
        self.held = self._read("held", Held.from_dict)
        self.miss = self._read("miss", Miss.from_dict)
        # A pause that cannot be read is still a pause.
        self.pause = self._read("pause", lambda data: str(data["reason"]), "its record is damaged")

    def hold(self, held: Held | None, soon: bool = True) -> None:
        """Without `soon` only `flush` writes to flash: switches between known placements may be many."""
        self.held = held
        self._write("held", held and held.to_dict(), soon)

    def set_miss(self, miss: Miss | None) -> None:
        self.miss = miss
        self._write("miss", miss and asdict(miss))

    def set_pause(self, reason: str | None) -> None:
        self.pause = reason
        self._write("pause", {"reason": reason} if reason else None)

    def flush(self) -> None:
        while self._unsaved:
            self._replace(self._state_dir, *self._unsaved.popitem())

    def _read(self, name: str, parse: Callable[[Any], T], if_damaged: T | None = None) -> T | None:
        fallback = None
        for path in (self._run_dir / f"{name}.json", self._state_dir / f"{name}.json"):
            try:
                data = json.loads(path.read_bytes())
                if data["format"] != FORMAT:
                    raise ValueError(f"its format is {data['format']!r}, and this release reads {FORMAT}")
                return None if data[name] is None else parse(data[name])
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                self._warn(f"{path} is ignored, as it is damaged or cannot be read: {error}")
                fallback = if_damaged
        return fallback

    def _write(self, name: str, value: object, soon: bool = True) -> None:
        text = self._unsaved[name] = json.dumps({"format": FORMAT, name: value}, indent=1)
        if not self._replace(self._run_dir, name, text):
            with suppress(OSError):  # An old copy would hide the state directory's.
                (self._run_dir / f"{name}.json").unlink()
            soon = True
        if soon:
            self.flush()

    def _replace(self, folder: Path, name: str, text: str) -> bool:
        path, draft = folder / f"{name}.json", folder / f".{name}.json"
        with suppress(OSError, ValueError):
            if path.read_text() == text:
                return True
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with draft.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            self._warn(f"cannot write {path}: {error.strerror}")
            return False
        return True
