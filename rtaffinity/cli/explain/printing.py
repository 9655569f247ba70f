"""What `explain` prints. A table that would be long shows its most telling rows; JSON has them all."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from rtaffinity.cli.explain.comparing import Comparison, Overlap, compare
from rtaffinity.cli.explain.costs import RelationCost, costs
from rtaffinity.cli.explain.headline import Figure, deciding_figure
from rtaffinity.cli.explain.judging import Judgement, judge
from rtaffinity.cli.explain.subject import Subject, TrialResult
from rtaffinity.cli.wording import ASK_DIAGNOSE
from rtaffinity.config.units import show_us
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.model.search_record import Neighbour
from rtaffinity.model.settings import describe_settings
from rtaffinity.output import say, say_json, say_table
from rtaffinity.text import count, first_of
from rtaffinity.tuning.result import Outcome

WIDTH = 100
MAX_ROWS = 16
MAX_PLACED = 5  # Tasks whose CPUs a trial's row shows.
MAX_TIMED = 3
MAX_CELL = 60


def show_explanation(subject: Subject, with_ranking: bool, as_json: bool) -> None:
    if as_json:
        say_json(explanation_as_dict(subject, costs(subject)))
        return
    colour = {Outcome.UNMET: "red", Outcome.UNKNOWN: "yellow"}.get(subject.outcome, "green")
    say(f"{subject.headline}." + f" {ASK_DIAGNOSE}" * (subject.outcome is Outcome.UNMET), colour=colour)
    if (lead := deciding_figure(subject.record)) and lead.limit_us:
        say(_describe_figure(lead, has_moved=bool(subject.record.assignment)))
    say(f"{subject.provenance}.")
    for section in (_show_tasks, _show_rule, _show_evidence, _show_costs):
        section(subject)
    if with_ranking:
        _show_ranking(subject)


def _describe_figure(figure: Figure, has_moved: bool) -> str:
    before, after = (show_us(us) or "an unknown value" for us in (figure.before_us, figure.after_us))
    course = f"went from {before} to {after}" if has_moved else f"was at {before}"
    return f"The {figure.name} of {figure.task} {course}, against a limit of {show_us(figure.limit_us)}."


def _show_tasks(subject: Subject) -> None:
    header = ["TASK", "ROLE", "CPUS", "GOAL", "BEFORE", "AFTER", "MAX BEFORE", "MAX AFTER", "LATE AFTER"]
    rows = [
        (
            one.task.name,
            one.role if subject.knows_tasks else None,
            format_cpu_list(one.cpus) or "as before",
            one.goal,
            *map(show_us, (one.before_us, one.after_us)),
            *map(show_us, (one.tail.max_before_us, one.tail.max_after_us) if one.tail else (None, None)),
            one.tail.late_after if one.tail and one.task.deadline_us else None,
        )
        for one in subject.tasks
    ]
    say()
    _table(header, rows, "task")


def _show_rule(subject: Subject) -> None:
    policy = subject.record.policy
    _heading("The rule")
    if policy is None:
        return say("There is none: a rule is learnt only for a placement that a search accepts.")
    _paragraph(policy.sentence)
    say("\n" + "\n".join(f"  {clause}" for clause in policy.clauses))
    if subject.obstacle:
        say(f"\nNote: {subject.obstacle}.", colour="yellow")
    return None


def _show_evidence(subject: Subject) -> None:
    trials, policy = subject.trials, subject.record.policy
    _heading("The evidence")
    if policy:
        _paragraph(policy.evidence)
    if not trials:
        return say("No trial is stored here, so nothing is known of what each condition is worth.")
    names = [one.task.name for one in subject.tasks]
    timed = [one.task.name for one in subject.tasks if one.tail or one.task.deadline_us][:MAX_TIMED]
    telling = sorted(trials, key=lambda one: (not one.accepted, not one.covered, not one.latency_us))
    rows = [
        (
            trial.number or "baseline",
            " ".join(f"{name}={trial.assignment[name]}" for name in names[:MAX_PLACED])
            + " ..." * (len(names) > MAX_PLACED),
            *(show_us(trial.latency_us.get(name)) for name in timed),
            {True: "yes", False: "no", None: None}[trial.covered],
            trial.ending + ", accepted" * trial.accepted,
        )
        for trial in sorted(telling[:MAX_ROWS], key=lambda one: one.number)
    ]
    if policy:
        say()
    say_table(("TRIAL", "PLACEMENT", *timed, "FITS RULE", "RESULT"), rows)
    _say_rest(len(trials), "trial")
    endings = {trial.ending for trial in trials}
    if TrialResult.CUT_SHORT in endings:
        say("`cut short` means that the trial was ended before it had enough cycles for a percentile.")
    if TrialResult.STARVED in endings:
        say("`starved` means that the trial held up a task so badly that it was undone at once.")
    if subject.other_trials:
        say(f"These trials were made with {describe_settings(subject.record.settings) or 'no shield'}.")
        say("\n".join(subject.other_trials[:MAX_ROWS]))
    return None


def _show_costs(subject: Subject) -> None:
    if not subject.trials:
        return
    _heading("What it costs to break each condition")
    if not (found := costs(subject)):
        say("The trials cannot tell.")
        return
    if any(cost.cost_us for cost in found):
        say("These are estimates. The range in brackets holds the true cost at least nine times in ten.")
    for cost in found:
        say(f"\n  {cost.phrase}" + " (not in the rule)" * bool(subject.bodies and not cost.in_rule))
        if cost.cost_us is not None:
            say(f"    Moving {cost.step} costs {cost.task} {cost.shown_cost} ({cost.shown_range}).")
        elif cost.measured_us:
            say(f"    It was tested by moving {cost.step}.")
        say(f"    {cost.certainty.words} {cost.basis}", colour=None if cost.certainty.is_known else "yellow")


def _show_ranking(subject: Subject) -> None:
    _heading("How `strategy: portfolio` would search this scenario again")
    if not (ranked := ranking(subject)):
        say("That depends on the tasks' roles; name the configuration with --config.")
        return
    say("Costs are in trials, with a penalty for failure, as learnt on simulated hosts.\n")
    rows = [(one["strategy"], f"{one['cost']:.1f}", one["share"]) for one in ranked]
    say_table(("STRATEGY", "PREDICTED COST", "SHARE OF TRIALS"), rows)


def explanation_as_dict(subject: Subject, relation_costs: list[RelationCost]) -> dict[str, Any]:
    record, policy = subject.record, subject.record.policy
    return _summary(subject) | {
        "origin": subject.origin,
        "hardware": record.scenario.hardware,
        "assignment": record.assignment,
        "placement": {one.task.name: sorted(one.cpus) for one in subject.tasks if one.cpus},
        "latency_us": record.latency_us,
        "baseline_us": record.baseline_us,
        "headline": subject.headline,
        "decided_by": (lead := deciding_figure(record)) and asdict(lead),
        "late": {task: tail.late_after for task, tail in record.tails.items()},
        "evidence": policy and policy.evidence,
        "clauses": [[asdict(subject.condition(literal)) for literal in body] for body in subject.bodies],
        "obstacle": subject.obstacle,
        "tried": list(map(asdict, subject.trials)),
        "settings": record.settings,
        "other_trials": list(map(asdict, record.other_trials)),
        "costs": list(map(asdict, relation_costs)),
        "ranking": ranking(subject),
    }


def _summary(subject: Subject) -> dict[str, Any]:
    """What `--list` shows of a policy."""
    record, policy = subject.record, subject.record.policy
    return {
        "id": record.id,
        "held": subject.is_accepted,
        "time": _iso_time(record.time_s) if record.time_s else None,
        "outcome": subject.outcome,
        "cpus": len(subject.problem.cpus),
        "tasks": len(subject.problem.tasks),
        "trials": record.trial_count,
        "policy": list(policy.clauses) if policy else [],
        "sentence": policy and policy.sentence,
    }


def _iso_time(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s).astimezone().isoformat(timespec="seconds")


def ranking(subject: Subject) -> list[dict[str, Any]]:
    """The portfolio's order for another search of this scenario, which would find this one stored."""
    from rtaffinity.search.portfolio import shipped_ranker

    past = [Neighbour(0, subject.record)] if subject.record.trials else []
    return [*map(asdict, shipped_ranker().rank(subject.problem, past))] if subject.knows_tasks else []


def show_list(subjects: Iterable[Subject], as_json: bool) -> None:
    if as_json:
        say_json({"policies": list(map(_summary, subjects))})
        return
    rows = [
        (
            subject.record.id,
            "yes" if subject.is_accepted else "no",
            subject.searched_at,
            subject.outcome,
            len(subject.problem.cpus),
            len(subject.problem.tasks),
            subject.record.trial_count,
            (policy := subject.record.policy) and " ".join(policy.clauses),
        )
        for subject in subjects
    ]
    if rows:
        say(f"The database holds {count(len(rows), 'search')}. `rtaffinity explain --id ID` shows one.\n")
        say_table(("ID", "HELD", "SEARCHED", "OUTCOME", "CPUS", "TASKS", "TRIALS", "RULE"), rows)
    else:
        say("No policy is stored. `rtaffinity tune` searches for one.")


def show_judgement(subject: Subject, placement: str, as_json: bool) -> bool:
    """Returns whether the placement satisfies the policy."""
    judgement = judge(subject, placement)
    say_json(asdict(judgement)) if as_json else _show_judgement(subject, judgement)
    return judgement.satisfied


def _show_judgement(subject: Subject, judgement: Judgement) -> None:
    if judgement.satisfied:
        say(f"The placement satisfies {subject.name}.", colour="green")
    else:
        say(f"The placement does not satisfy {subject.name}.", colour="red")
    if judgement.assumed:
        stay = (f"{task}={judgement.assignment[task]}" for task in judgement.assumed)
        say(f"Tasks not named stay where they were placed: {first_of(stay, 4)}.")
    if not judgement.allowed:
        say("It breaks a constraint or overfills a CPU, so it would not be applied.", colour="yellow")
    assert subject.record.policy
    for at, failures in enumerate(judgement.failures):
        _heading(f"Clause {at + 1} {'fails' if failures else 'holds'}")
        say(f"  {subject.record.policy.clauses[at]}")
        for failure in failures:
            say(f"\n  fails: {failure.literal}\n  needs: {failure.phrase}\n  found: {failure.found}")
    if trial := judgement.trial:
        figures = first_of((f"{task} {show_us(us)}" for task, us in trial.latency_us.items()), 4)
        name = f"trial {trial.number}" if trial.number else "the baseline"
        say(f"\nIt was {name}: {trial.ending}" + f", with {figures}" * bool(figures) + ".")
    if judgement.expected:
        say("\nNo trial measured it. These estimates give a range that is right at least nine times in ten.")
        worst = sorted(judgement.expected.items(), key=lambda pair: -pair[1].median_us)
        rows = [(task, *map(show_us, (us.median_us, us.low_us, us.high_us))) for task, us in worst]
        _table(("TASK", "TAIL", "FROM", "TO"), rows, "task")


def show_comparison(a: Subject, b: Subject, as_json: bool) -> None:
    comparison = compare(a, b)
    if as_json:
        say_json({"a": _summary(a), "b": _summary(b), **asdict(comparison)})
        return
    say(f"{a.name.capitalize()} (A) and {b.name} (B) {_how_they_differ(comparison)}.\n")
    for letter, subject in zip("AB", (a, b), strict=True):
        policy = subject.record.policy
        say(f"{letter}  {subject.provenance}", bold=True)
        say("\n".join(f"   {clause}" for clause in (policy.clauses if policy else ["It has no rule."])))
    _heading("Conditions")
    sides = {"both": comparison.common, "A": comparison.only_a, "B": comparison.only_b}
    rows = [(side, one.literal, one.phrase) for side, conditions in sides.items() for one in conditions]
    say_table(("IN", "CONDITION", "MEANING"), rows)
    _heading("Contradictions")
    for pair in comparison.contradictions:
        _paragraph(f"A asks that {pair.a.phrase}; B, that {pair.b.phrase}.")
    if not comparison.contradictions:
        say("No condition of one rules out a condition of the other.")
    _heading("Overlap")
    _paragraph(_overlap("A", "B", comparison.overlap_a))
    _paragraph(_overlap("B", "A", comparison.overlap_b))
    _heading("Where each was found")
    if comparison.scenario:
        cells = [(one.what, _cut(one.a), _cut(one.b)) for one in comparison.scenario]
        _table(("WHAT", "A", "B"), cells, "difference")
    else:
        say("The hardware, the tasks and the load are the same.")


def _how_they_differ(comparison: Comparison) -> str:
    if any(pair.decisive for pair in comparison.contradictions):
        return "contradict each other: no placement can satisfy both"
    if differing := len(comparison.only_a) + len(comparison.only_b):
        return f"differ in {count(differing, 'condition')}"
    return "use the same conditions" if comparison.common else "have no conditions to compare"


def _overlap(home: str, guest: str, overlap: Overlap | None) -> str:
    if overlap is None:
        return f"They cannot be compared where {home} was found: a rule is missing, or does not apply there."
    if overlap.exact or not overlap.covered:
        placements = count(overlap.covered, "placement")
        text = (
            f"Where it was found, {home} allows {placements}, and {guest} allows {overlap.shared:,} of them"
        )
    else:
        share = f"{overlap.shared / overlap.covered:.0%} of a sample of {overlap.covered}"
        text = f"Where it was found, {home} allows too many placements to count; {guest} allows {share}"
    if overlap.shared and overlap.accepted_too is not None:
        text += f", {'including' if overlap.accepted_too else 'but not'} the one that {home} accepted"
    return f"{text}."


def _cut(text: str | None) -> str | None:
    return text if text is None or len(text) <= MAX_CELL else f"{text[: MAX_CELL - 3]}..."


def _heading(text: str) -> None:
    say(f"\n{text}", bold=True)


def _paragraph(text: str) -> None:
    say(textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], noun: str) -> None:
    say_table(header, rows[:MAX_ROWS])
    _say_rest(len(rows), noun)


def _say_rest(total: int, noun: str) -> None:
    if total > MAX_ROWS:
        say(f"... and {count(total - MAX_ROWS, f'more {noun}')}; --json has them all.")
