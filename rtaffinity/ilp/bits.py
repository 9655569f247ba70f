"""Many example sets as the columns of a matrix of 64-bit words: NumPy is quickest along the long axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Numbers = NDArray[Any]


def pack(sets: Sequence[int], width: int) -> Words:
    words = width // 64 + 1
    content = b"".join([members.to_bytes(8 * words, "little") for members in sets])
    return np.frombuffer(content, "<u8").reshape(len(sets), words).T.copy()


def unpack(sets: Words) -> NDArray[np.uint8]:
    """A row for each set, and a column for each example."""
    return np.unpackbits(np.ascontiguousarray(sets.T).view(np.uint8), axis=-1, bitorder="little")


def count(sets: Words) -> Numbers:
    counts: Numbers = np.add.reduce(np.bitwise_count(sets), axis=0, dtype=np.int32)
    return counts


def steps_for(sets: Numbers) -> int:
    """The work in one pass over a matrix."""
    return 6 + sets.size // 600
