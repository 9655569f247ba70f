"""Names, counts and lists as people read them."""

from collections.abc import Iterable, Mapping


def printable(text: str) -> str:
    """Process names may hold escape sequences and bytes that are not UTF-8; show those as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_of(names: Iterable[str], most: int = 8, joiner: str = ", ") -> str:
    """`a, b, c and 9 more`."""
    listed = list(names)
    return joiner.join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")


def show_assignment(assignment: Mapping[str, int]) -> str:
    shown = [f"{task}={cpu}" for task, cpu in assignment.items()]
    return first_of(shown, 16 if len(shown) <= 16 else 12, " ")
