"""Which of two selectors that both match a thread is the narrower.

The answer rests on the selectors alone. Counting what they match would hand threads back and forth as
other processes come and go.
"""

from fnmatch import fnmatchcase
from functools import lru_cache

from rtaffinity.config.values import Match

_THREAD_KEYS = ("thread", "policy", "priority")
# From the narrowest: one process, one program, a group of programs.
_SCOPES = (("pid", "pidfile"), ("exe", "name", "cmdline"), ("unit", "container", "cgroup"))
_PROCESS_KEYS = tuple(key for scope in _SCOPES for key in scope)


def narrows_to_threads(match: Match) -> bool:
    return not _is_within(Match(), match, _THREAD_KEYS)


@lru_cache(maxsize=4096)
def is_narrower(a: Match, b: Match) -> bool:
    if not _is_within(a, b, _THREAD_KEYS):
        return False
    if not _is_within(b, a, _THREAD_KEYS):
        return True
    if _scope(a) != _scope(b):
        return _scope(a) < _scope(b)
    return _is_within(a, b, _PROCESS_KEYS) and not _is_within(b, a, _PROCESS_KEYS)


def _scope(match: Match) -> int:
    used = (rank for rank, keys in enumerate(_SCOPES) if any(getattr(match, key) is not None for key in keys))
    return next(used, len(_SCOPES))


def _is_within(a: Match, b: Match, keys: tuple[str, ...]) -> bool:
    """Whether `a` asks at least what `b` asks, in these keys."""
    return all(_implies(key, getattr(a, key), getattr(b, key)) for key in keys)


def _implies(key: str, a: object, b: object) -> bool:
    if b is None or a == b or (key, b) == ("thread", "*"):
        return True
    if isinstance(a, range) and isinstance(b, range):
        return set(a) <= set(b)
    if not (isinstance(a, str) and isinstance(b, str)):
        return False
    if key == "cgroup":
        return fnmatchcase(f"{a.strip('/')}/", f"{b.strip('/')}/*".lstrip("/"))
    if key == "unit":
        is_in_slice = b.endswith(".slice") and not a.endswith(".slice")
        return is_in_slice or fnmatchcase(a.removesuffix(".service"), b.removesuffix(".service"))
    if key == "cmdline":
        return fnmatchcase(a, f"*{b}*")
    # `*` fits the glob `?` as text, but matches more.
    return fnmatchcase(a, b) and ("*" in b or "*" not in a)
