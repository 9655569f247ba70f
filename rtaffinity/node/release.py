"""Giving everything back, for good."""

from rtaffinity.node.memory import Memory
from rtaffinity.placement import Placer, Released

RELEASED = "released by an operator"
"""Why a daemon is paused after a release."""


def release(placer: Placer, memory: Memory, keep_import: bool = False) -> Released:
    # Forget first: if this is cut short, no later start may take the placement for one lost in a reboot.
    if memory.held:
        memory.hold(None)
    memory.flush()
    if not keep_import and not memory.pause:  # Else the next daemon would hold it again, unasked.
        memory.forget_import()
    return placer.release()
