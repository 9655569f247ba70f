"""Reading a scenario of ASlib, the library of algorithm selection problems."""

import csv
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from benchmarks.ranking.runs import Response, Runs

_RESPONSES = {
    "ok": Response.ANSWER,
    "not_applicable": Response.UNKNOWN,
    "other": Response.UNKNOWN,
    "timeout": Response.FAILURE,
    "memout": Response.FAILURE,
    "crash": Response.FAILURE,
}


def read_scenario(folder: Path) -> tuple[Runs, NDArray[np.intp], list[str]]:
    """The runs, each instance's fold and the solvers' names. It must have run times and every feature."""
    timeout_s = float(yaml.safe_load((folder / "description.txt").read_bytes())["algorithm_cutoff_time"])
    features = {
        instance: list(map(float, values)) for instance, *values in _rows(folder / "feature_values.arff")
    }
    folds = {instance: int(fold) for instance, fold in _rows(folder / "cv.arff")}
    results = {
        (instance, solver): (float(time_s), _RESPONSES[status])
        for instance, solver, time_s, status in _rows(folder / "algorithm_runs.arff")
    }
    solvers = sorted({solver for _, solver in results})
    table = np.array([[[results[instance, solver] for solver in solvers]] for instance in features])
    runs = Runs(np.array([*features.values()]), table[..., 0], table[..., 1].astype(np.intp), timeout_s)
    return runs, np.array([folds[instance] for instance in features]), solvers


def _rows(path: Path) -> list[list[str]]:
    """The data of an ARFF file: the first repetition, without that column."""
    lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    rows = csv.reader((line for line in lines if line and line[0] not in "@%"), quotechar="'")
    return [[instance, *rest] for instance, repetition, *rest in rows if float(repetition) == 1]
