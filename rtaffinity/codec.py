"""The one way to store values: dataclasses become plain data by their annotations, and come back checked.

A field's name is its key on disk, so the tests open frozen samples of every format. A field with a default
may be added within a format: readers pass over keys that they do not know. Such a key may also stay absent
when what was read is written again, so its absence says nothing of the format. Rules beyond a field's type go
in the class's `__post_init__`, which raises ValueError.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

_T = TypeVar("_T")


def to_data(value: object) -> Any:
    """Dictionaries with text keys, lists, tuples and scalars. A set becomes a list, in no fixed order."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_plain)


def from_data(data: object, kind: type[_T]) -> _T:
    """Raises ValueError with the place of the first fault."""
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(str(error)) from None


# The JSON is the standard library's, as msgspec's has no infinity and refuses names that are not UTF-8.


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(to_data(value), indent=indent, separators=None if indent else (",", ":"))


def from_json(text: str | bytes, kind: type[_T]) -> _T:
    """Raises ValueError, whatever the damage."""
    try:
        return from_data(json.loads(text), kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _plain(value: Any) -> object:
    return dict(value) if isinstance(value, Mapping) else value.tolist()  # The rest are NumPy's.
