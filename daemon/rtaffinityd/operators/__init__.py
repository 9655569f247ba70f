"""The operator socket: `varlink` is the wire, `access` says who may do what, and `server` answers."""

from rtaffinityd.operators.server import OperatorServer

__all__ = ["OperatorServer"]
