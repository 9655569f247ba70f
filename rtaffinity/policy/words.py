"""Rules in plain words."""

from collections.abc import Mapping, Sequence

from rtaffinity.model.list_relations import Tally
from rtaffinity.model.relations import Level, Relation
from rtaffinity.policy.rules import Body, Group, Literal, Term

_NOUNS = {
    Group.CRITICAL: "critical task",
    Group.BACKGROUND: "background task",
    Group.CHAIN: "task in a chain",
}
_SHARES = {f"diff_{level}s": f"shares_{level}" for level in Level}


def sentence(bodies: Sequence[Body], known: Mapping[str, Relation]) -> str:
    if not all(bodies):
        return "Any placement will do."
    conditions = (_enumerate([phrase(literal, known) for literal in body]) for body in bodies)
    return f"A placement is good when {'; or when '.join(conditions)}."


def phrase(literal: Literal, known: Mapping[str, Relation]) -> str:
    if literal.tally is None:
        return _plain(literal, known[literal.relation].phrase)
    if literal.tally is Tally.COUNT:
        return _counted(literal, known)
    return _paired(literal, known)


def _plain(literal: Literal, template: str) -> str:
    if isinstance(literal.terms[-1], int):
        by_identity = {"shares_lp": "{0} is on {1}", "diff_lps": "{0} is not on {1}"}
        template = by_identity.get(literal.relation, template)
    said = template.format(*map(_name, literal.terms))
    return f"it is not so that {said}" if literal.negated else said


def _counted(literal: Literal, known: Mapping[str, Relation]) -> str:
    group = literal.terms[0]
    assert isinstance(group, Group)
    template = known[literal.relation].phrase
    if group is Group.CHAIN and literal.most == 0 and literal.relation in _SHARES:
        return known[_SHARES[literal.relation]].phrase.format(_name(group), "its neighbours")
    if group is Group.CHAIN:
        return f"for {_amount(literal, 'chain link')}, {template.format('one end', 'the other')}"
    if _is_plural(literal):
        template = template.replace("{0} is ", "{0} are ")
    return template.format(_amount(literal, _NOUNS[group]))


def _paired(literal: Literal, known: Mapping[str, Relation]) -> str:
    subject, group = literal.terms
    assert isinstance(group, Group)
    template, others = known[literal.relation].phrase, _amount(literal, _NOUNS[group])
    if literal.relation in _SHARES:
        template = known[_SHARES[literal.relation]].phrase
        others = _name(group) if literal.most == 0 else f"all but {others}"
    elif literal.relation == "shares_lp" and isinstance(subject, int):
        template = "{0} holds {1}"
    elif group is Group.CRITICAL and subject is not Group.BACKGROUND and literal.relation in _SHARES.values():
        others = "no other critical task" if literal.most == 1 else f"{others} (itself included)"
    # A bound on the largest count binds every member from above only, and the smallest from below.
    binds_all = not literal.least if literal.tally is Tally.MAX else literal.most is None
    if isinstance(subject, Group) and not binds_all:
        extreme = "most" if literal.tally is Tally.MAX else "fewest"
        return template.format(f"the {_NOUNS[subject]} with the {extreme}", others)
    return template.format(_name(subject), others)


def _name(term: Term) -> str:
    if isinstance(term, Group):
        return f"every {_NOUNS[term]}"
    if isinstance(term, int):
        return f"CPU {term}"
    return term if term.isprintable() else repr(term)


def _amount(literal: Literal, noun: str) -> str:
    least, most = literal.least, literal.most
    noun += "s" * _is_plural(literal)
    if most is None:
        return f"at least {least} {noun}"
    if least == most:
        return f"exactly {most} {noun}" if most else f"no {noun}"
    return f"{least} to {most} {noun}" if least else f"at most {most} {noun}"


def _is_plural(literal: Literal) -> bool:
    return (literal.least if literal.most is None else literal.most) > 1


def _enumerate(phrases: Sequence[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)}{',' * (len(first) > 1)} and {last}" if first else last
