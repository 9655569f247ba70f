"""The child that answers `ask` and `tell`, runs Prolog and writes the database. It ends with its input."""

import pickle
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rtaffinity.errors import Error
from rtaffinity.model.experience import Experience
from rtaffinity.model.problem import Assignment
from rtaffinity.model.trial import Trial
from rtaffinity.node.advisor import Brief
from rtaffinity.node.starting import first_assignments
from rtaffinity.policy import check_policy
from rtaffinity.prolog import read_knowledge
from rtaffinity.search import Search
from rtaffinity.store import FILE_NAME, Store

NEIGHBOURS = 5


class Counsel:
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def begin(self, brief: Brief) -> None:
        self._brief, problem = brief, brief.scenario.problem
        self._store = Store(brief.state_dir / FILE_NAME, self.warnings.append)
        self._knowledge = read_knowledge(brief.knowledge, problem) if brief.knowledge else ()
        past = []
        try:
            past = self._store.nearest(brief.scenario, NEIGHBOURS)
        except Error as error:
            self.warnings.append(f"searching with no stored scenario: {error}")
        self._search = Search(problem, brief.strategy, past=past, knowledge=self._knowledge)
        if brief.start:
            self._start_from(brief.start)

    def _start_from(self, path: Path) -> None:
        try:
            assignments = first_assignments(path, self._search.problem, self._brief.absent, self._knowledge)
        except Error as error:
            self.warnings.append(f"searching with no starting point: {error}")
            return
        if not assignments:
            self.warnings.append(f"searching with no starting point: nothing allowed satisfies {path}")
        for assignment in assignments:
            self._search.suggest(assignment)

    def ask(self) -> Assignment | None:
        return self._search.ask()

    def tell(self, trial: Trial) -> None:
        self._search.discard(trial.assignment)  # A later window of one placement replaces the earlier.
        self._search.tell(
            trial.assignment, trial.latency_us, cut_short=trial.cut_short, starved=trial.starved
        )

    def conclude(self, experience: Experience) -> Experience:
        experience = replace(experience, time_s=time.time())
        try:
            if experience.assignment:
                policy = self._search.policy(experience.assignment, beaten_us=experience.baseline_us)
                check_policy(
                    policy,
                    self._search.problem,
                    [experience.assignment],
                    self._knowledge,
                    self._brief.knowledge,
                )
                experience = replace(experience, policy=policy)
            self._store.mark_used(self._brief.reused)
            experience = replace(experience, id=self._store.save(experience))
            if experience.assignment:
                self._store.mark_accepted(experience.id)
        except Error as error:
            self.warnings.append(f"the result was not stored: {error}")
        return experience


def serve() -> None:
    counsel = Counsel()
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(counsel, method)(*arguments)
            except Error as error:
                answer = error
            pickle.dump((answer, counsel.warnings), sys.stdout.buffer)
            sys.stdout.buffer.flush()
            counsel.warnings.clear()


if __name__ == "__main__":
    serve()
