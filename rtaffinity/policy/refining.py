"""Fitting one clause around a good placement, the seed."""

from collections.abc import Sequence

import numpy as np

from rtaffinity.model.space import Row
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.evidence import Evidence, Examples
from rtaffinity.policy.induction import induce
from rtaffinity.policy.language import PIN_COST, Language
from rtaffinity.policy.rules import Body, Literal, terms_of

PRECISION = 0.95  # By the surrogate's account. It is seldom so sure, and then LEAST_GAIN sets the length.
LEAST_PRECISION = 0.75  # To reach this, a clause may pin tasks to the seed's CPUs, and at worst all of them.
LEAST_GAIN = 0.025  # In precision, from a literal of cost 1. It grows with the square of the cost.
SHARPNESS = 3  # Chances are raised to this power, so that literals are chosen for what is surely good.
MAX_BODY = 8  # Only a failed trial makes a clause longer.
MAX_PINS = 24
MAX_SUSPECTS = 16
RESTATING_STEPS = 20_000


class Refiner:
    def __init__(self, evaluator: Evaluator, language: Language, evidence: Evidence, seed: Row) -> None:
        self._evaluator, self._evidence, self._seed = evaluator, evidence, seed
        self._costs = language.true_of(seed, self._suspects())
        self._only_seed = language.only(seed)

    def clause(self, drafts: Sequence[Body]) -> Body:
        """It covers the seed and no failed trial. It starts from a draft if one covers the seed."""
        costs = self._costs
        body = next((draft for draft in drafts if all(literal in costs for literal in draft)), ())
        body = self._grow(body, [literal for literal in costs if costs[literal] < PIN_COST], PRECISION)
        body = self._grow(body, list(costs), LEAST_PRECISION)
        while self._evidence.covers_failure(body):
            body = (*body, self._against_failures(body))
        body = self._restate(self._prune(body))
        if self._is_unsound(body) and len(self._only_seed) <= MAX_PINS:
            body = self._prune(self._only_seed)
        return tuple(literal for literal in costs if literal in body)

    def _is_unsound(self, body: Body) -> bool:
        """It is imprecise, or it fences the seed in CPU by CPU, and a sample may have missed a gap."""
        examples = self._examples(body)
        names_cpu = any(isinstance(term, int) for term in terms_of([body]))
        is_fence = names_cpu and not examples.fair.any() and self._evidence.space.listed is None
        return is_fence or examples.precision < LEAST_PRECISION

    def _examples(self, body: Body) -> Examples:
        return self._evidence.within(body, self._seed)

    def _suspects(self) -> list[int]:
        """The CPUs that the failed trials nearest to the seed used in place of its own."""
        nearest = sorted(self._evidence.failed, key=lambda row: np.count_nonzero(row != self._seed))
        positions = dict.fromkeys(at for row in nearest for at in row[row != self._seed].tolist())
        return [self._evaluator.problem.cpus[at].id for at in positions][:MAX_SUSPECTS]

    def _grow(self, body: Body, literals: Sequence[Literal], precision: float) -> Body:
        """Add the literal with the best FOIL gain for its cost, until the clause is that precise."""
        costs = [self._costs[literal] for literal in literals]
        while literals and len(body) < MAX_BODY and (examples := self._examples(body)).precision < precision:
            if examples.precision >= LEAST_PRECISION:  # Then no gain is worth covering nothing untried.
                examples = examples.only(examples.fair)
            truth = self._evaluator.on(examples.rows).each(literals)
            weights = examples.chances**SHARPNESS + 1e-12
            good = np.array([weights[line].sum() for line in truth]) + 1e-15
            information = np.log(good / np.maximum(truth.sum(axis=1), 1) / weights.mean())
            gain = (good / weights.sum() * information / costs).round(6)
            if gain.max() < 1e-3:
                break
            body = (*body, literals[int(gain.argmax())])
        return body

    def _against_failures(self, body: Body) -> Literal:
        """The literal that shuts out most of the failed trials, and keeps most of what is good."""
        evidence, on, literals = self._evidence, self._evaluator.on, list(self._costs)
        failed = evidence.failed[on(evidence.failed).all(body)]
        shut_out = 1 - on(failed).each(literals).mean(axis=1)
        examples = self._examples(body)
        kept = np.array([examples.chances[line].sum() for line in on(examples.rows).each(literals)])
        trials_kept = on(evidence.good).each(literals).sum(axis=1)
        worth = (0.01 + kept / (examples.chances.sum() + 1e-9)) * (1 + trials_kept)
        return literals[int((shut_out * worth / list(self._costs.values())).round(9).argmax())]

    def _prune(self, body: Body) -> Body:
        """Drop, dearest first, each literal that no failed trial needs and that adds too little precision."""
        for literal in sorted(body, key=lambda literal: -self._costs[literal]):
            shorter = tuple(other for other in body if other != literal)
            if self._can_replace(body, shorter, LEAST_GAIN * min(self._costs[literal], PIN_COST) ** 2):
                body = shorter
        return body

    def _restate(self, body: Body) -> Body:
        """The plainest way to say the same, whichever way the growing happened to take."""
        if len(body) < 2:
            return body
        wider = (tuple(other for other in body if other != literal) for literal in body)
        rows = np.vstack([self._evidence.failed, *(self._examples(near).rows for near in (body, *wider))])
        inside = self._evaluator.on(rows).all(body)
        # Only what holds wherever the clause does can be part of another way to say it.
        truth = self._evaluator.on(rows[inside])
        plain = [
            one for one, cost in self._costs.items() if (cost == 1 or one in body) and truth.of(one).all()
        ]
        found = induce(
            self._evaluator,
            plain,
            self._seed[None],
            rows[~inside],
            max_body=len(body),
            max_clauses=1,
            max_steps=RESTATING_STEPS,
            exact=True,
        )
        return found[0] if found and self._can_replace(body, found[0], LEAST_GAIN) else body

    def _can_replace(self, body: Body, other: Body, loss: float) -> bool:
        if self._evidence.covers_failure(other):
            return False
        now, then = self._examples(body), self._examples(other)
        if not then.fair.any():
            return not now.fair.any()
        if not now.fair.any():  # It is never wrong, but a clause that is precise enough says more.
            return then.precision >= LEAST_PRECISION
        floor = LEAST_PRECISION if now.precision >= LEAST_PRECISION else 0
        return then.precision >= max(floor, min(PRECISION, now.precision * (1 - loss)))
