"""Giving everything back, for good."""

from rtaffinity.node.memory import Memory
from rtaffinity.placement import Placer, Released

RELEASED = "released by an operator"
"""Why a daemon is paused after a release."""


def release(placer: Placer, memory: Memory) -> Released:
    # Forget first: if this is cut short, no later start may take the placement for one lost in a reboot.
    if memory.held:
        memory.hold(None)
    return placer.release()
