"""Exports that load on first use, so that quick commands and the latency client do not pay for NumPy."""

from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str, **homes: str) -> Callable[[str], object]:
    """The package's `__getattr__`. `homes` gives the module inside it that defines each name."""

    def export(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return export
