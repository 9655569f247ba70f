"""Random graphs of the kind that Han (DAML 2024) trains and measures on."""

import numpy as np

from rtaffinity.chains.graph import Edge, Graph

GROUPS = ((20, 3), (50, 5), (100, 10))
"""The paper's numbers of tasks and processors."""


def random_graph(tasks: int, processors: int, rng: np.random.Generator) -> Graph:
    """Tasks cost 1 to 20 and edges 1 to 10. There are about two edges a task.

    Half the graphs join pairs at random, and are wide; in the others each task follows one to three
    earlier ones, and they are deep.
    """
    if rng.random() < 0.5:
        pairs = np.argwhere(np.triu(rng.random((tasks, tasks)) < 4 / max(tasks - 1, 1), k=1)).tolist()
    else:
        pairs = [
            [int(source), target]
            for target in range(1, tasks)
            for source in rng.choice(target, min(target, int(rng.integers(1, 4))), replace=False)
        ]
    return Graph(
        tuple(f"p{at}" for at in range(processors)),
        tuple(f"t{at}" for at in range(tasks)),
        rng.integers(1, 21, (tasks, processors)).astype(float),
        tuple(Edge(source, target, float(rng.integers(1, 11))) for source, target in pairs),
    )
