"""Damaged copies of good inputs, and a cap on what reading one may cost.

For a long run with new inputs each time: FUZZ_EXAMPLES=20000 pytest tests/fuzz
"""

import json
import os
import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))

_WORDS = (
    *(
        "",
        " ",
        "\n",
        "\r\n",
        "\t",
        "\0",
        "\ufeff",
        "\u2028",
        "\\",
        "\\ud800",
        "'",
        '"',
        "²",
        "٣",
        "µ",
        "\u017f",
        "İ",
    ),
    *"()[]{},.:;-+*&!#%_=<>|/?~",
    *("0", "-1", "1.5", "8192", "1e308", "1e999", "1e-999", "nan", "inf", "null", "true", str(2**64)),
    *("9" * 400, "9" * 5000, "a" * 5000, "[" * 2000, "(" * 2000, "0-8191", "0-999999999"),
)
_PIECES = [word.encode() for word in _WORDS] + [b"\xff", b"\xed\xa0\x80"]
_VALUES = (
    *(None, True, 0, -1, 1.5, 2**64, 10**400, 1e308, float("inf"), float("nan")),
    *("", "x", "\0", "\ud800", "0-999999999", [], [[]], [None], [0, 0], ["x"], {}, {"x": None}, {"x": 1}),
)
_SWOLLEN_BYTES = 100_000
_TOKEN = re.compile(rb"\w+|.", re.DOTALL)


def fuzz(inputs, examples=150):
    """The test's last parameter takes the inputs. Its fixtures are shared by all of them."""
    options = settings(
        max_examples=EXAMPLES or examples,
        derandomize=not EXAMPLES,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    return lambda test: options(given(inputs)(test))


@st.composite
def damaged(draw, *texts):
    """One of the texts, as bytes, with a few words replaced, added, repeated or cut off."""
    tokens = _TOKEN.findall(draw(st.sampled_from(texts)).encode())
    chance = draw(st.randoms(use_true_random=True))  # Hypothesis's own choices favour the first words.
    if chance.random() < 0.05:  # Whatever takes quadratic time cannot get through this within the cap.
        at = chance.randrange(len(tokens))
        piece = chance.choice((b"".join(tokens[at : at + chance.randint(1, 12)]), chance.choice(_PIECES[1:])))
        return b"".join([*tokens[:at], piece * (_SWOLLEN_BYTES // len(piece)), *tokens[at:]])
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(tokens) + 1)
        piece = chance.choice(chance.choice((_PIECES, _PIECES, tokens or _PIECES)))
        tokens[at : at + chance.choice((0, 1, 1, 1, 3, len(tokens)))] = [piece]
    return b"".join(tokens)


@st.composite
def misshapen(draw, document):
    """Still JSON, but one of its values is missing or of another kind."""
    chance, top = draw(st.randoms(use_true_random=True)), [json.loads(json.dumps(document))]
    parent, key = chance.choice(list(_places(top)))
    if parent is not top and chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = chance.choice(_VALUES)
    return json.dumps(top[0]).encode()


def damaged_json(document):
    return misshapen(document) | damaged(json.dumps(document))


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])


class TooSlow(BaseException):
    """No `except Exception` in the code under test can swallow it."""


@contextmanager
def capped(cpu_s=2, more_mb=256):
    """Raises TooSlow or MemoryError. CPU time, unlike wall time, does not depend on the machine's load."""

    def give_up(*_):
        raise TooSlow(f"over {cpu_s} s of CPU")

    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    handler = signal.signal(signal.SIGPROF, give_up)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (more_mb << 20), limits[1]))
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)
