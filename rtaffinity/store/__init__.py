"""The policy database: scenarios, their trials and their policies."""

from rtaffinity.store.database import NewerFormat, Unavailable
from rtaffinity.store.store import FILE_NAME, Store

__all__ = ["FILE_NAME", "NewerFormat", "Store", "Unavailable"]
