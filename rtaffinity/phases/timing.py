"""When to switch for the next phase. Too early misses in the old phase, and too late in the new."""

from collections.abc import Sequence
from statistics import fmean

CUE_MISSES = 3
_TICK_S = 0.1


def reaction_s(late_per_s: float) -> float:
    """How long the first misses of a phase take to show that it has come."""
    return _TICK_S + max(_TICK_S / 2, CUE_MISSES / late_per_s)


def best_offset_s(errors_s: Sequence[float], early_per_s: float, late_per_s: float) -> float | None:
    """The time to switch, from the predicted end, that would have missed least at these past errors.

    The rates are the misses that the wrong placement adds before and after the change.
    None says that it is better to wait for the first misses.
    """
    wait_s = reaction_s(late_per_s)

    def misses(offset_s: float) -> float:
        return fmean(
            early_per_s * max(error_s - offset_s, 0) + late_per_s * min(max(offset_s - error_s, 0), wait_s)
            for error_s in errors_s
        )

    earliest_s = min(errors_s) - (max(errors_s) - min(errors_s)) - 2 * _TICK_S
    # Where it costs nothing, a margin guards against an error larger than any so far.
    best_s = min([earliest_s, *errors_s], key=misses)
    # Past errors flatter the offset that was fitted to them.
    return best_s if misses(best_s) < 0.75 * late_per_s * wait_s else None
