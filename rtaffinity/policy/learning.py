"""Learning a policy from the trials, and from what the surrogate expects of the other placements.

The ILP solver drafts clauses from a sample of all placements. Good ones are often too rare for a sample to
hold any, and a draft may trade a trial for brevity. So each clause is then tested on fresh placements that it
covers: it gains literals until it is precise and covers no failed trial, and loses those it can do without.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.relations import Relation
from rtaffinity.model.trial import Trial
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.evidence import Chance, Evidence, Examples
from rtaffinity.policy.induction import induce
from rtaffinity.policy.language import PIN_COST, Costs, Language
from rtaffinity.policy.rules import Body, Literal
from rtaffinity.policy.value import Policy
from rtaffinity.policy.writing import write_policy
from rtaffinity.search.space import Row

PRECISION = 0.9  # Aimed for by the surrogate's account, so that 0.8 is left in fact.
LEAST_GAIN = 0.03  # In precision, for each unit of a literal's cost.
LEAST_NEW_SHARE = 0.04  # Of the sample's good placements, for a clause that no trial calls for.
MAX_CLAUSES = 6
MAX_CLAUSES_SAMPLED = 2  # Each costs many rounds of sampling.
MAX_BODY = 6  # Only a failed trial makes a clause longer.
MAX_SUSPECTS = 16
DRAFT_STEPS = 100_000
DRAFT_WEIGHT = 256  # Small samples are repeated up to this, or brevity would outweigh their examples.


def learn_policy(
    problem: Problem,
    trials: Sequence[Trial],
    chance: Chance,
    knowledge: Sequence[Relation] = (),
    accepted: Assignment | None = None,
    seed: int = 0,
) -> Policy:
    """A short policy that covers `accepted` (or the best trial) and no other placement that failed."""
    evaluator = Evaluator(problem, knowledge)
    evidence = Evidence(evaluator, trials, chance, accepted, np.random.default_rng(abs(seed)))
    return _Learner(evaluator, Language(evaluator, knowledge), evidence).learn()


class _Learner:
    def __init__(self, evaluator: Evaluator, language: Language, evidence: Evidence) -> None:
        self._evaluator, self._language, self._evidence = evaluator, language, evidence
        sample = evidence.sample
        self._likely = sample.only(sample.chances >= PRECISION)
        self._drafts = self._draft()

    def learn(self) -> Policy:
        evidence = self._evidence
        limit = MAX_CLAUSES_SAMPLED if evidence.space.listed is None else MAX_CLAUSES
        clauses = {self._clause(evidence.accepted): evidence.accepted}
        passed_over: list[Body] = []
        seeds = np.vstack(
            [evidence.good, self._likely.rows[np.argsort(-self._likely.chances, kind="stable")]]
        )
        while len(clauses) < limit and len(passed_over) < limit - 1:
            seeds = seeds[~self._evaluator.on(seeds).any([*clauses, *passed_over])]
            if not len(seeds):
                break
            body = self._clause(seeds[0])
            if self._adds_to(list(clauses), body) and evidence.within(body, seeds[0]).precision >= PRECISION:
                clauses[body] = seeds[0]
            else:
                passed_over.append(body)
        for body in list(clauses):
            others = [other for other in clauses if other != body]
            if self._evaluator.on(evidence.accepted[None]).any(others)[0] and not self._adds_to(others, body):
                del clauses[body]
        return self._policy(clauses)

    def _draft(self) -> list[Body]:
        sample = self._evidence.sample
        if not len(self._likely.rows):
            return []
        repeats = 1 + DRAFT_WEIGHT // len(sample.rows)
        return induce(
            self._evaluator,
            self._language.general,
            self._likely.rows.repeat(repeats, axis=0),
            sample.rows[sample.chances < 0.5].repeat(repeats, axis=0),
            max_body=4,
            max_clauses=MAX_CLAUSES,
            max_steps=DRAFT_STEPS,
        )

    def _clause(self, seed: Row) -> Body:
        costs = self._language.true_of(seed, self._suspects(seed))
        drafts = (draft for draft in self._drafts if all(literal in costs for literal in draft))
        body = self._grow(next(drafts, ()), seed, costs)
        for literal in sorted(body, key=lambda literal: -costs[literal]):
            shorter = tuple(other for other in body if other != literal)
            if self._can_stand_for(body, shorter, seed, costs[literal]):
                body = shorter
        order = {literal: place for place, literal in enumerate(costs)}
        return tuple(sorted(body, key=order.__getitem__))

    def _suspects(self, seed: Row) -> list[int]:
        """The CPUs that the failed trials nearest to the seed used in its place."""
        nearest = sorted(self._evidence.failed, key=lambda row: np.count_nonzero(row != seed))
        positions = dict.fromkeys(at for row in nearest for at in row[row != seed].tolist())
        return [self._evaluator.problem.cpus[at].id for at in positions][:MAX_SUSPECTS]

    def _grow(self, body: Body, seed: Row, costs: Costs) -> Body:
        evidence = self._evidence
        general = {literal: cost for literal, cost in costs.items() if cost < PIN_COST}
        while len(body) < MAX_BODY and (examples := evidence.within(body, seed)).precision < PRECISION:
            if (literal := self._most_informative(general, examples)) is None:
                break
            body = (*body, literal)
        while evidence.covers_failure(body):
            body = (*body, self._against_failures(body, seed, costs))
        return body

    def _most_informative(self, costs: Costs, examples: Examples) -> Literal | None:
        """FOIL's gain for its cost, with each example counted as good by its chance."""
        literals = list(costs)
        truth = self._evaluator.on(examples.rows).each(literals)
        chances = examples.chances + 1e-9
        good = np.array([chances[line].sum() for line in truth]) + 1e-12
        gain = good / chances.sum() * np.log(good / np.maximum(truth.sum(axis=1), 1) / chances.mean())
        gain = (gain / list(costs.values())).round(6)
        return literals[int(gain.argmax())] if gain.max(initial=0) > 1e-3 else None

    def _against_failures(self, body: Body, seed: Row, costs: Costs) -> Literal:
        """The literal that shuts out most of the failed trials, and keeps most of what is good."""
        evidence, literals = self._evidence, list(costs)
        failed = evidence.failed[self._evaluator.on(evidence.failed).all(body)]
        shut_out = 1 - self._evaluator.on(failed).each(literals).mean(axis=1)
        examples = evidence.within(body, seed)
        truth = self._evaluator.on(examples.rows).each(literals)
        kept = np.array([examples.chances[line].sum() for line in truth]) / (examples.chances.sum() + 1e-9)
        trials_kept = 1 + self._evaluator.on(evidence.good).each(literals).sum(axis=1)
        merit = shut_out * (0.01 + kept) * trials_kept / list(costs.values())
        return literals[int(merit.round(9).argmax())]

    def _can_stand_for(self, body: Body, shorter: Body, seed: Row, saving: float) -> bool:
        evidence = self._evidence
        if evidence.covers_failure(shorter):
            return False
        before = evidence.within(body, seed).precision
        return evidence.within(shorter, seed).precision >= min(PRECISION, before * (1 - LEAST_GAIN * saving))

    def _adds_to(self, bodies: list[Body], body: Body) -> bool:
        """Whether it covers a good trial that the others miss, or a fair share of the likely placements."""
        tried, likely = self._evaluator.on(self._evidence.good), self._evaluator.on(self._likely.rows)
        new = np.count_nonzero(likely.all(body) & ~likely.any(bodies))
        return bool(
            (tried.all(body) & ~tried.any(bodies)).any() or new > LEAST_NEW_SHARE * len(self._likely.rows)
        )

    def _policy(self, clauses: dict[Body, Row]) -> Policy:
        evidence, bodies = self._evidence, list(clauses)
        measured = evidence.good[self._evaluator.on(evidence.good).any(bodies)]
        precision = min(evidence.within(body, seed).precision for body, seed in clauses.items())
        inferred = None
        if evidence.space.listed is not None:
            covered = evidence.sample.only(self._evaluator.on(evidence.sample.rows).any(bodies))
            inferred = len(covered.rows) - int(evidence.space.allows(measured).sum())
            precision = covered.precision if len(covered.rows) else precision
        return replace(
            write_policy(self._evaluator, bodies, lists=self._language.lists),
            measured=len(measured),
            excluded=len(evidence.failed),
            inferred=inferred,
            precision=round(precision, 3),
        )
