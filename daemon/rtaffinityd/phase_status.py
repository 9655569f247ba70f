"""The phases, as `status` and the metrics give them."""

from dataclasses import dataclass

from rtaffinity.phases.forecast import Method
from rtaffinity.phases.tasks import Level, TaskPhases
from rtaffinity.phases.tracker import Tracker


@dataclass(frozen=True)
class NodePhase:
    number: int
    age_s: float
    left_s: float | None
    """None the first time that it is seen."""
    method: Method | None
    next: int | None
    """Set only while the cycle is regular enough to be acted on."""


@dataclass(frozen=True)
class TaskPhase:
    level: Level
    left_s: float | None
    method: Method | None


def node_phase(phases: Tracker, now_s: float) -> NodePhase | None:
    """None until the load has changed."""
    track, phase, outlook = phases.track, phases.phase, phases.outlook
    if not track or not phase:
        return None
    is_confirmed = phase is track.label
    method = track.method if is_confirmed else Method.SIMPLE if outlook else None
    end_s = outlook.end_s if outlook else track.end_s if is_confirmed else None
    age_s = round(now_s - phases.start_s, 1)
    following = outlook.following.number if outlook else None
    return NodePhase(phase.number, age_s, _left_s(end_s, now_s), method, following)


def task_phase(phases: TaskPhases, task: str, now_s: float) -> TaskPhase | None:
    if not (level := phases.levels.get(task)):
        return None
    if not (track := phases.tracks.get(task)):
        return TaskPhase(level, None, None)
    return TaskPhase(level, _left_s(track.end_s, now_s), track.method)


def _left_s(end_s: float | None, now_s: float) -> float | None:
    return None if end_s is None else round(max(end_s - now_s, 0.0), 1)
