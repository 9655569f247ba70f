"""Prometheus metrics: `counts` adds up, `page` words it, and `exporter` serves it."""

from rtaffinityd.metrics.exporter import Exporter

__all__ = ["Exporter"]
