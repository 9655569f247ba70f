"""The policy file: Prolog facts and clauses that a person can read, and that are loaded as data."""

import json
import textwrap
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rtaffinity.errors import InputError
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.relations import Relation
from rtaffinity.model.search_record import Policy
from rtaffinity.model.settings import Settings, SettingValue
from rtaffinity.policy.evaluation import RuleEvaluator
from rtaffinity.policy.parser import ClauseParser, Token, Tokens
from rtaffinity.policy.rules import Body, Group, terms_of, variables
from rtaffinity.policy.writing import write_policy
from rtaffinity.text import read_text

FORMAT = 1
MAX_CHARACTERS = 256 * 1024
MAX_CLAUSES = 100


@dataclass(frozen=True)
class PolicyFile:
    policy: Policy
    assignment: Assignment = field(default_factory=dict)
    """The placement that was measured, if any."""
    hardware: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of the machine that it is meant for. With none it is meant for any."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """How many CPUs each task needed."""
    settings: Settings = field(default_factory=dict)
    """What the rule holds together with."""

    @property
    def digest(self) -> str:
        """Equal for files that differ only in their layout and comments.

        `held.json` stores it, so a change to the wording of `text` makes an upgrade place the tasks anew.
        """
        return f"{zlib.crc32(self.text().encode()):08x}"

    def text(self) -> str:
        notes = ("An rtaffinity policy.", self.policy.sentence, self.policy.evidence)
        sections = (
            [f"% {line}" for note in notes for line in textwrap.wrap(note, 98, break_on_hyphens=False)],
            [f"policy_format({FORMAT})."],
            [f"hardware({_quoted(key)}, {_quoted(value)})." for key, value in self.hardware.items()],
            [f"placed({_quoted(task)}, {cpu})." for task, cpu in self.assignment.items()],
            [f"width({_quoted(task)}, {width})." for task, width in self.widths.items()],
            [f"setting({_quoted(name)}, {_setting_text(value)})." for name, value in self.settings.items()],
            self.policy.clauses,
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def load_policy_file(path: Path, problem: Problem, knowledge: Iterable[Relation] = ()) -> PolicyFile:
    text = read_text(path, "policy", 4 * MAX_CHARACTERS)  # UTF-8 takes up to four bytes for each.
    return parse_policy_file(text, str(path), problem, knowledge)


def parse_policy_file(
    text: str, source: str, problem: Problem, knowledge: Iterable[Relation] = ()
) -> PolicyFile:
    """Only one `assign` clause is required. Clauses are written anew, so none of the text reaches Prolog."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source}: a policy may have {MAX_CHARACTERS} characters at most")
    tokens, evaluator = Tokens(text, source), RuleEvaluator(problem, knowledge)
    variable_of = {task: variable for variable, task in variables(problem).items()}
    tasks = {variable_of[task.name]: task.name for task in problem.tasks}
    facts: dict[str, dict[str, Any]] = {"hardware": {}, "placed": {}, "width": {}, "setting": {}}
    bodies: list[Body] = []
    has_lists = False
    while tokens.next.kind != "end":
        if tokens.next.text not in ("assign", *facts, "policy_format"):
            tokens.refuse_next("assign, hardware, placed, width, setting or policy_format")
        start = tokens.take("atom", "a fact")
        if start.text == "assign":
            if len(bodies) == MAX_CLAUSES:
                tokens.refuse(start, f"a policy may have {MAX_CLAUSES} clauses at most")
            head, body = ClauseParser(tokens, tasks, evaluator.known).read()
            has_lists |= any(isinstance(term, Group) for term in (*head, *terms_of([body])))
            bodies.append(body)
            continue
        tokens.expect("(")
        if start.text in facts:
            _read_fact(tokens, start, facts[start.text])
        elif (number := tokens.whole("the format's number")) != FORMAT:
            message = f"the policy is in format {number}, and this release reads format {FORMAT}"
            tokens.refuse(start, message, "upgrade rtaffinity" if number > FORMAT else None)
        tokens.expect(")")
        tokens.expect(".")
    if not bodies:
        tokens.refuse(tokens.next, "the policy has no assign clause")
    policy = write_policy(evaluator, bodies, lists=has_lists)
    settings = {name: _setting_value(text) for name, text in facts["setting"].items()}
    return PolicyFile(policy.under(settings), facts["placed"], facts["hardware"], facts["width"], settings)


def _setting_text(value: SettingValue) -> str:
    return _quoted("true" if value is True else str(value))


def _setting_value(text: str) -> SettingValue:
    return int(text) if text.isdecimal() and len(text) < 10 else text.lower() == "true" or text


def _read_fact(tokens: Tokens, start: Token, given: dict[str, Any]) -> None:
    """`hardware`, `placed`, `width` or `setting`, up to its closing bracket."""
    if (key := tokens.string("a name")) in given:
        tokens.refuse(start, f"{start.text} is given twice for {key!r}", "remove one")
    tokens.expect(",")
    if start.text in ("hardware", "setting"):
        given[key] = tokens.string("a value")
    else:
        given[key] = tokens.whole("a CPU" if start.text == "placed" else "a number of CPUs")
    if start.text == "width" and not given[key]:
        tokens.refuse(start, f"the width of {key!r} is 0", "a task needs at least one CPU")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
