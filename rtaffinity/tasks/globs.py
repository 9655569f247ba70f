"""Globs over names, some of which the kernel has cut short."""

import re
from fnmatch import translate

NAME_BYTES = 15
_ATOM = re.compile(r"\[!?.[^]]*]|.", re.DOTALL)


def compile_globs(*globs: str) -> re.Pattern[str]:
    """Each also matches its own text, so that `worker[0]` and `getty@tty\\x2d1` need no escapes."""
    return re.compile("|".join(f"{translate(glob)}|{re.escape(glob)}\\Z" for glob in globs))


def cut(glob: str) -> str:
    """The glob for the first 15 bytes of the names that `glob` matches.

    After a `*` nothing says where the cut falls, and the glob stays as it is.
    """
    kept, room = b"", NAME_BYTES
    for atom in _ATOM.findall(glob):
        if room <= 0:
            break
        if atom == "*":
            return glob
        is_set = len(atom) > 1
        encoded = atom.encode(errors="surrogateescape")
        kept += encoded if is_set else encoded[:room]
        room -= 1 if is_set else len(encoded)
    return kept.decode(errors="replace")
