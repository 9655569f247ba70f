"""Replacing a file so that a reader, or the next boot, finds the old one or all of the new."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes, draft: Path) -> None:
    """For files in /run, which everyone may read and no reboot keeps. `draft` is beside `path`."""
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def write_durably(path: Path, text: str) -> None:
    """These machines are switched off at the mains, so the rename is synced as well as the text."""
    draft = path.with_name(f".{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
