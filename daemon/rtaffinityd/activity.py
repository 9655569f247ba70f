"""What the supervisor is busy with or waiting for."""

from enum import StrEnum

GATE_RETRY_S = 2.0


class State(StrEnum):
    OBSERVING = "observing"
    WAITING = "waiting"
    """No critical task runs."""
    HOLDING = "holding"
    CHECKING = "checking"
    SEARCHING = "searching"
    FORBIDDEN = "forbidden"
    BACKOFF = "backoff"
    CONTESTED = "contested"
    PAUSED = "paused"


class Activity:
    def __init__(self, now_s: float) -> None:
        self.current: tuple[State, str] | None = None
        """And why. None at rest."""
        self.not_before_s = now_s
        """Until then only an operator's request is served."""

    @property
    def is_forbidden(self) -> bool:
        return bool(self.current and self.current[0] is State.FORBIDDEN)

    def wait(self, state: State, reason: str, until_s: float) -> None:
        self.current, self.not_before_s = (state, reason), until_s

    def stop_waiting(self) -> None:
        self.not_before_s = 0.0
