"""The operator's policy file, turned into a placement for this host as it is now."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rtaffinity.errors import Error, InputError
from rtaffinity.load import Usage
from rtaffinity.node.memory import Held
from rtaffinity.node.node import Node
from rtaffinity.node.problem import idle_problem, loaded_problem
from rtaffinity.policy import choose_assignment, fingerprint, load_policy_file
from rtaffinity.prolog import read_knowledge


class GivenPolicy:
    """Making one reads the file, and raises InputError if it is bad or meant for other hardware."""

    def __init__(self, path: Path, node: Node) -> None:
        self._path, self._node = path, node
        problem = idle_problem(node.view, node.ground.placer, absent_too=True)
        self._knowledge = read_knowledge(node.config.knowledge, problem) if node.config.knowledge else ()
        self._file = load_policy_file(path, problem, self._knowledge)
        # Where the interrupts arrive is no part of the hardware: the rule follows them.
        hardware = {
            key: value for key, value in self._file.hardware.items() if not key.endswith("interrupts")
        }
        here = fingerprint(problem, node.view.host.fingerprint.to_dict())
        if mismatches := replace(self._file, hardware=hardware).mismatches(here):
            raise InputError(f"{path}: the policy is for other hardware: {'; '.join(mismatches)}")

    def prescribe(self, usage: Mapping[str, Usage]) -> Held:
        node, policy = self._node, self._file.policy
        problem = loaded_problem(node.view, node.ground.placer, usage, absent_too=True)
        is_held = node.held and node.held.policy == policy
        preferred = node.held.assignment if node.held and is_held else self._file.assignment
        assignment = choose_assignment(policy, problem, preferred, self._knowledge)
        if assignment is None:
            raise Error(f"no allowed placement satisfies the policy in {self._path}")
        widths = {task.name: task.width for task in problem.tasks}
        return Held(
            assignment, problem.placement(assignment), node.view.host.fingerprint.to_dict(), widths, policy
        )
