"""The little Prolog syntax that a policy needs. Text is only ever read, never run."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, TypeVar

from rtaffinity.errors import InputError

_T = TypeVar("_T")

_TOKEN = re.compile(
    r"""(?P<gap>\s+|%[^\n]*|/\*.*?\*/)
    |(?P<number>[0-9]{1,9}(?:\.[0-9]{1,20})?(?!\w))
    |(?P<variable>[A-Z_]\w*)
    |(?P<atom>[a-z]\w*)
    |(?P<string>"(?:[^"\\\n]|\\.)*+")
    |(?P<symbol>:-|\\\+|\\==|\\=|=:=|=\\=|==|=<|>=|<=|/\*|.)""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    offset: int


class Tokens:
    """A cursor. Errors start with `SOURCE:LINE:COLUMN: `."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._rest = self._scan()
        self.next = next(self._rest)

    def _scan(self) -> Iterator[Token]:
        end = 0
        for match in _TOKEN.finditer(self._text):
            if match.lastgroup != "gap":
                end = match.end()
                yield Token(str(match.lastgroup), match[0], match.start())
        while True:
            yield Token("end", "", end)

    def take(self, kind: str, expected: str) -> Token:
        if self.next.kind != kind:
            self.refuse_next(expected)
        token, self.next = self.next, next(self._rest)
        return token

    def skip(self, symbol: str) -> bool:
        """Pass the symbol if it comes next."""
        return self.next.text == symbol and bool(self.take("symbol", symbol))

    def expect(self, symbol: str) -> None:
        if not self.skip(symbol):
            self.refuse_next(f"'{symbol}'")

    def whole(self, expected: str) -> int:
        if "." in self.next.text:
            self.refuse_next(expected)
        return int(self.take("number", expected).text)

    def string(self, expected: str) -> str:
        token = self.take("string", f"{expected} in double quotes")
        try:
            return str(json.loads(token.text))
        except ValueError:
            self.refuse(token, "this text holds a bad escape or a control character")

    def arguments(self, read: Callable[[], _T]) -> list[_T]:
        self.expect("(")
        found = [read()]
        while self.skip(","):
            found.append(read())
        self.expect(")")
        return found

    def refuse_next(self, expected: str) -> NoReturn:
        found = repr(self.next.text[:40]) if self.next.text else "the end of the file"
        remedies = {";": "write one clause for each alternative", "<=": "Prolog writes it =<"}
        self.refuse(self.next, f"expected {expected}, found {found}", remedies.get(self.next.text))

    def refuse(self, token: Token, message: str, remedy: str | None = None) -> NoReturn:
        line = self._text.count("\n", 0, token.offset) + 1
        column = token.offset - self._text.rfind("\n", 0, token.offset)
        raise InputError(f"{self._source}:{line}:{column}: {message}", remedy)
