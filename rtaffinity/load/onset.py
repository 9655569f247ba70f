"""When, to a fraction of a reading, a known step of the load took place."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def headway(rates: Floats, before: Floats, after: Floats) -> Floats:
    """How far each row of rates lies on the way from `before` (0) to `after` (1)."""
    step = np.where(after == before, np.inf, after - before)
    return np.asarray(np.clip(np.median((rates - before) / step, axis=-1), 0, 1))


def onset(seconds: Floats, shares: Floats) -> tuple[float, int]:
    """From consecutive readings' lengths and headway: the seconds since the step, and the reading with it.

    A rate is a mean over its reading, so the one that holds the step is a mixture, whose shares date it.
    """
    first = int(np.argmax(np.cumsum((shares - 0.5)[::-1])[::-1]))
    if first and shares[first - 1] > 1 - shares[first]:
        first -= 1
    return float(seconds[first] * shares[first] + seconds[first + 1 :].sum()), first
