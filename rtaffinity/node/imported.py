"""The imported policy: a policy file in the state directory, to hold or to start a search from."""

from contextlib import suppress
from pathlib import Path

from rtaffinity.config.values import Config
from rtaffinity.durable import write_durably
from rtaffinity.errors import Error


class Imported:
    def __init__(self, state_dir: Path) -> None:
        self.to_hold = state_dir / "imported.pl"
        self.to_start_from = state_dir / "start.pl"

    @property
    def is_held(self) -> bool:
        return bool(_if_there(self.to_hold))

    def policy_to_hold(self, config: Config) -> Path | None:
        return config.policy or _if_there(self.to_hold)

    def starting_point(self, config: Config) -> Path | None:
        return _if_there(self.to_start_from) or self.policy_to_hold(config)

    def save(self, text: str, as_start: bool) -> Path:
        """A running daemon reads either the earlier file or all of this one."""
        path = self.to_start_from if as_start else self.to_hold
        try:
            write_durably(path, text)
            if not as_start:
                self.to_start_from.unlink(missing_ok=True)
        except OSError as error:
            raise Error(
                f"cannot write {path}: {error.strerror}",
                "run as root; if the state directory is read-only, name the file under `policy:` instead",
            ) from None
        return path

    def forget(self) -> list[Path]:
        """Returns the files that were there. Raises OSError."""
        found = [path for path in (self.to_hold, self.to_start_from) if _if_there(path)]
        for path in found:
            path.unlink(missing_ok=True)
        return found


def _if_there(path: Path) -> Path | None:
    with suppress(OSError):
        return path if path.exists() else None
    return None
