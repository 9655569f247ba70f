"""Many example sets as the columns of a matrix of 64-bit words: NumPy is quickest along the long axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Numbers = NDArray[Any]

_SETS_AT_ONCE = 1024  # Bounds the memory that the copies on the way take.


def pack(sets: Sequence[int], within: int) -> Words:
    """Each set's members that are in `within`. Words below its first member are left out."""
    skipped = max(0, (within & -within).bit_length() - 1) // 64 * 64
    words = (within >> skipped).bit_length() // 64 + 1
    matrix = np.empty((words, len(sets)), "<u8")
    for start in range(0, len(sets), _SETS_AT_ONCE):
        chunk = sets[start : start + _SETS_AT_ONCE]
        content = b"".join(
            [((members & within) >> skipped).to_bytes(8 * words, "little") for members in chunk]
        )
        matrix[:, start : start + len(chunk)] = np.frombuffer(content, "<u8").reshape(-1, words).T
    return matrix


def unpack(sets: Words) -> NDArray[np.uint8]:
    """A row for each set, and a column for each example."""
    return np.unpackbits(np.ascontiguousarray(sets.T).view(np.uint8), axis=-1, bitorder="little")


def count(sets: Words) -> Numbers:
    counts: Numbers = np.add.reduce(np.bitwise_count(sets), axis=0, dtype=np.int32)
    return counts


def steps_for(sets: Numbers) -> int:
    """The work in one pass over a matrix."""
    return 6 + sets.size // 600
