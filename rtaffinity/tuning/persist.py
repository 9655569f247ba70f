"""A search that outlasts passing upsets, for callers that want one answer."""

from rtaffinity.tuning.job import Job
from rtaffinity.tuning.loop import search
from rtaffinity.tuning.plant import Cause, Decision, Plant, Steps
from rtaffinity.tuning.progress import Progress
from rtaffinity.tuning.result import Result

ATTEMPTS = 8
_FINAL = (Cause.GATE, Cause.BUDGET, Cause.RIVAL)


def persist(
    plant: Plant, job: Job, progress: Progress, improve: bool = False, must_move: bool = False
) -> Steps[Result]:
    """Each attempt starts from the baseline, and keeps the trials that the upset did not void."""
    measured = job.goals.keys() & plant.present()
    for attempt in range(1, ATTEMPTS + 1):
        result = yield from search(plant, job, progress, improve, must_move)
        if not result.upset or result.upset.cause in _FINAL or measured - plant.present():
            break
        if attempt < ATTEMPTS:
            plant.note(Decision("discard", f"{result.reason}; starting from the baseline again"))
    return result
