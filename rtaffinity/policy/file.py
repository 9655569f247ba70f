"""The policy file: Prolog facts and clauses that a person can read, and that are loaded as data."""

import json
import textwrap
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rtaffinity.errors import InputError
from rtaffinity.model.policy import Policy
from rtaffinity.model.problem import Assignment, Problem
from rtaffinity.model.relations import Relation
from rtaffinity.policy.evaluation import Evaluator
from rtaffinity.policy.parser import ClauseParser
from rtaffinity.policy.rules import Body, Group, terms_of, variables
from rtaffinity.policy.tokens import Token, Tokens
from rtaffinity.policy.writing import write_policy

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

    @property
    def digest(self) -> str:
        """Equal for files that differ only in their layout and comments."""
        return f"{zlib.crc32(self.text().encode()):08x}"

    def text(self) -> str:
        notes = ("An rtaffinity policy.", self.policy.sentence, self.policy.evidence)
        sections = (
            [f"% {line}" for note in notes for line in textwrap.wrap(note, 98, break_on_hyphens=False)],
            [f"policy_format({FORMAT})."],
            [f"hardware({_quoted(key)}, {_quoted(value)})." for key, value in self.hardware.items()],
            [f"placed({_quoted(task)}, {cpu})." for task, cpu in self.assignment.items()],
            [f"width({_quoted(task)}, {width})." for task, width in self.widths.items()],
            self.policy.clauses,
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def load_policy_file(path: Path, problem: Problem, knowledge: Iterable[Relation] = ()) -> PolicyFile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the policy: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the policy is not UTF-8 text", "save it as UTF-8") from None
    return parse_policy_file(text, str(path), problem, knowledge)


def parse_policy_file(
    text: str, source: str, problem: Problem, knowledge: Iterable[Relation] = ()
) -> PolicyFile:
    """Only one `assign` clause is required. Clauses are written anew, so none of the text reaches Prolog."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source}: a policy may have {MAX_CHARACTERS} characters at most")
    return _FileParser(Tokens(text, source), Evaluator(problem, knowledge)).read()


class _FileParser:
    def __init__(self, tokens: Tokens, evaluator: Evaluator) -> None:
        self._tokens, self._evaluator = tokens, evaluator
        variable_of = {task: variable for variable, task in variables(evaluator.problem).items()}
        self._tasks = {variable_of[task.name]: task.name for task in evaluator.problem.tasks}
        self._bodies: list[Body] = []
        self._lists = False
        self._hardware: dict[str, str] = {}
        self._assignment: dict[str, int] = {}
        self._widths: dict[str, int] = {}

    def read(self) -> PolicyFile:
        tokens = self._tokens
        readers = {
            "assign": self._read_clause,
            "hardware": self._read_hardware,
            "placed": self._read_placed,
            "width": self._read_width,
            "policy_format": self._read_format,
        }
        while tokens.next.kind != "end":
            if tokens.next.text not in readers:
                tokens.refuse_next("assign, hardware, placed, width or policy_format")
            start = tokens.take("atom", "a fact")
            readers[start.text](start)
        if not self._bodies:
            tokens.refuse(tokens.next, "the policy has no assign clause")
        policy = write_policy(self._evaluator, self._bodies, lists=self._lists)
        return PolicyFile(policy, self._assignment, self._hardware, self._widths)

    def _read_clause(self, start: Token) -> None:
        if len(self._bodies) == MAX_CLAUSES:
            self._tokens.refuse(start, f"a policy may have {MAX_CLAUSES} clauses at most")
        head, body = ClauseParser(self._tokens, self._tasks, self._evaluator.known).read()
        self._lists |= any(isinstance(term, Group) for term in (*head, *terms_of([body])))
        self._bodies.append(body)

    def _read_format(self, start: Token) -> None:
        self._tokens.expect("(")
        if (number := self._tokens.whole("the format's number")) != FORMAT:
            message = f"the policy is in format {number}, and this release reads format {FORMAT}"
            self._tokens.refuse(start, message, "upgrade rtaffinity" if number > FORMAT else None)
        self._close()

    def _read_hardware(self, start: Token) -> None:
        key = self._read_key(start, self._hardware)
        self._hardware[key] = self._tokens.string("a value")
        self._close()

    def _read_placed(self, start: Token) -> None:
        task = self._read_key(start, self._assignment)
        self._assignment[task] = self._tokens.whole("a CPU")
        self._close()

    def _read_width(self, start: Token) -> None:
        task = self._read_key(start, self._widths)
        self._widths[task] = self._tokens.whole("a number of CPUs")
        if not self._widths[task]:
            self._tokens.refuse(start, f"the width of {task!r} is 0", "a task needs at least one CPU")
        self._close()

    def _read_key(self, start: Token, given: Mapping[str, object]) -> str:
        self._tokens.expect("(")
        key = self._tokens.string("a name")
        if key in given:
            self._tokens.refuse(start, f"{start.text} is given twice for {key!r}", "remove one")
        self._tokens.expect(",")
        return key

    def _close(self) -> None:
        self._tokens.expect(")")
        self._tokens.expect(".")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
