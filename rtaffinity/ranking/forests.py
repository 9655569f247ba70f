"""Regression forests as plain arrays, so that predicting needs neither scikit-learn nor a pickle."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Forests(NamedTuple):
    """One forest for each output. All arrays but `roots` are by node."""

    roots: NDArray[np.int32]
    """By forest and tree."""
    children: NDArray[np.int32]
    """Where to go if the feature is at most the threshold, and if it is above. A leaf leads to itself."""
    feature: NDArray[np.int32]
    threshold: Floats
    value: Floats

    def predict(self, features: Floats) -> Floats:
        """By row of `features` and forest."""
        rounded = features.astype(np.float32)  # As scikit-learn does, which matters at a threshold.
        each = np.arange(len(features))[:, None, None]
        nodes = np.tile(self.roots, (len(features), 1, 1))
        while (self.children[nodes, 0] != nodes).any():
            is_above = rounded[each, self.feature[nodes]] > self.threshold[nodes]
            nodes = self.children[nodes, is_above.astype(np.intp)]
        return np.asarray(self.value[nodes].mean(axis=2))
