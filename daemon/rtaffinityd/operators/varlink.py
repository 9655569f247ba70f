"""Varlink's messages: JSON objects, each ended by a NUL byte."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

SERVICE = "org.varlink.service"
_ITEMS_PER_PIECE = 10


class Refusal(Exception):
    """An error reply."""

    def __init__(self, error: str, **parameters: object) -> None:
        super().__init__(error)
        self.message = _encode({"error": error, "parameters": parameters}) + b"\0"


@dataclass(frozen=True)
class Call:
    method: str
    parameters: dict[str, Any]
    more: bool
    oneway: bool

    @classmethod
    def parse(cls, request: bytes) -> "Call":
        """Raises ValueError."""
        try:
            message = json.loads(request)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(message, dict) or not isinstance(message.get("method"), str):
            raise ValueError("it is not an object with a `method`")
        if not isinstance(parameters := message.get("parameters"), dict | None):
            raise ValueError("its `parameters` are not an object")
        flags = (message.get(flag) is True for flag in ("more", "oneway"))
        return cls(message["method"], parameters or {}, *flags)

    def arguments(self, types: Mapping[str, type]) -> dict[str, Any]:
        """Null stands for a parameter that is left out."""
        for name, value in self.parameters.items():
            if name not in types or (value is not None and type(value) is not types[name]):
                raise invalid(name)
        return {name: value for name, value in self.parameters.items() if value is not None}


def invalid(parameter: str) -> Refusal:
    return Refusal(f"{SERVICE}.InvalidParameter", parameter=parameter)


def reply(parameters: object, *, continues: bool = False) -> bytes:
    """A dataclass goes as an object of its fields."""
    return _encode({"parameters": parameters} | ({"continues": True} if continues else {})) + b"\0"


def long_reply(name: str, items: Sequence[object]) -> Iterator[bytes]:
    """A reply that holds one list, encoded a little at a time."""
    yield b'{"parameters":{%b:[' % _encode(name)
    for start in range(0, len(items), _ITEMS_PER_PIECE):
        yield b"," * (start > 0) + _encode(items[start : start + _ITEMS_PER_PIECE])[1:-1]
    yield b"]}}\0"


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)


def _encode(value: object) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()
