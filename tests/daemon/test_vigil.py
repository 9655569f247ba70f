import numpy as np
from rtaffinityd.vigil import Stream

from rtaffinity.model.batch import Batch
from rtaffinity.model.goal import Goal


def test_misses_from_before_a_slow_move_raise_no_alarm():
    stream, misses = Stream(Goal(250.0), now_s=0.0), Batch(np.full(3000, 900.0))
    stream.add(misses, now_s=3.0)
    assert (stream.alarm(3.0), stream.samples) == (None, 0)
    stream.add(misses, now_s=6.0)
    assert stream.alarm(6.0) == "3000 misses in one burst"
