"""Many example sets at once, as the rows of a matrix of 64-bit words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Numbers = NDArray[Any]


def pack(sets: Sequence[int], width: int) -> Words:
    words = width // 64 + 1
    content = b"".join([members.to_bytes(8 * words, "little") for members in sets])
    return np.frombuffer(content, "<u8").reshape(len(sets), words)


def unpack(sets: Words) -> NDArray[np.uint8]:
    return np.unpackbits(sets.view(np.uint8), axis=-1, bitorder="little")


def count(sets: Words) -> Numbers:
    counts: Numbers = np.bitwise_count(sets).sum(axis=-1, dtype=np.int32)
    return counts


def steps_for(sets: Numbers) -> int:
    """The work in one pass over a matrix."""
    return 15 + sets.size // 400
