"""Writes placements to Linux, and undoes them."""

from rtaffinity.placement.drift import Drift, DriftKind
from rtaffinity.placement.inspector import Inspector
from rtaffinity.placement.irqs import ImmovableIrq
from rtaffinity.placement.lock import WriterBusy
from rtaffinity.placement.outcome import Released
from rtaffinity.placement.placer import Placer

__all__ = ["Drift", "DriftKind", "ImmovableIrq", "Inspector", "Placer", "Released", "WriterBusy"]
