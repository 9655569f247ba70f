"""AllowedCPUs of systemd units, over D-Bus."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rtaffinity.durable import write_atomically
from rtaffinity.errors import Error
from rtaffinity.placement.kernel import Mask, format_mask, read_file
from rtaffinity.placement.record import UnitEntry

_MANAGER = "/org/freedesktop/systemd1"
_TIMEOUT_S = 25
_CONTROL_DIR = Path("/run/systemd/system.control")
_TRANSIENT_DIR = Path("/run/systemd/transient")


def systemd_runs() -> bool:
    """The test that sd_booted(3) makes."""
    return Path("/run/systemd/system").is_dir()


def _to_bytes(cpus: Mask) -> bytes:
    return sum(1 << cpu for cpu in cpus).to_bytes(max(cpus, default=-1) // 8 + 1, "little")


def _from_bytes(bits: bytes) -> Mask:
    return frozenset(cpu for cpu in range(8 * len(bits)) if bits[cpu // 8] >> cpu % 8 & 1)


def _last_word(unit: str) -> Path:
    """At a reload, a unit's own AllowedCPUs is added to systemd's drop-in or wins over it, but not this."""
    return _CONTROL_DIR / f"{unit}.d" / "zz-rtaffinity.conf"


def _write_drop_in(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, os.fsencode(text), path.with_name("rtaffinity.new"))


def _remove_drop_in(path: Path) -> None:
    for file in (path, path.with_name("rtaffinity.new")):
        if file.exists():
            file.unlink()
    if path.parent.exists() and not any(path.parent.iterdir()):
        path.parent.rmdir()


class Systemd:
    """Connects when first needed, and again after a failure."""

    def __init__(self) -> None:
        self._connection: Any = None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def ping(self) -> None:
        """Also waits for the cgroup work that earlier calls have queued."""
        self._call(_MANAGER, "org.freedesktop.DBus.Peer", "Ping")

    def describe(self, unit: str) -> UnitEntry:
        """What to give back to a unit that is about to be changed."""
        folder = _TRANSIENT_DIR if self._get(unit, "Transient", "Unit") else _CONTROL_DIR
        drop_in = folder / f"{unit}.d" / "50-AllowedCPUs.conf"
        kind = _kind(unit)
        return UnitEntry(
            allowed_cpus=_from_bytes(self._get(unit, "AllowedCPUs", kind)),
            drop_in=str(drop_in),
            drop_in_text=read_file(drop_in) if drop_in.exists() else None,
            pins=_from_bytes(self._get(unit, "CPUAffinity", kind)) if kind == "Service" else frozenset(),
        )

    def confine(self, unit: str, entry: UnitEntry, cpus: Mask) -> None:
        with self._unless_gone(unit):
            self._set(unit, cpus)
            if entry.allowed_cpus:
                text = f"[{_kind(unit)}]\nAllowedCPUs=\nAllowedCPUs={format_mask(cpus)}\n"
                _write_drop_in(_last_word(unit), text)
        self.ping()

    def give_back(self, unit: str, entry: UnitEntry, free_cpus: Mask) -> None:
        """Restore the property and the files. systemd then wants a `reload`."""
        with self._unless_gone(unit):
            if not entry.allowed_cpus:
                # Clearing the property leaves the old CPUs in force while the controller stays on.
                self._set(unit, free_cpus)
            self._set(unit, entry.allowed_cpus)
            if entry.drop_in_text is not None:
                _write_drop_in(Path(entry.drop_in), entry.drop_in_text)
        if entry.drop_in_text is None:
            _remove_drop_in(Path(entry.drop_in))
        _remove_drop_in(_last_word(unit))
        self.ping()

    def reload(self) -> None:
        self._manage("Reload")
        self.ping()

    @contextmanager
    def _unless_gone(self, unit: str) -> Iterator[None]:
        """A transient unit ends with its processes, and that is routine."""
        try:
            yield
        except Error:
            if self._get(unit, "LoadState", "Unit") == "loaded":
                raise

    def _set(self, unit: str, cpus: Mask) -> None:
        self._manage("SetUnitProperties", "sba(sv)", unit, True, [("AllowedCPUs", ("ay", _to_bytes(cpus)))])

    def _get(self, unit: str, name: str, kind: str) -> Any:
        (path,) = self._manage("LoadUnit", "s", unit)
        interface = f"org.freedesktop.systemd1.{kind}"
        return self._call(path, "org.freedesktop.DBus.Properties", "Get", "ss", interface, name)[0][1]

    def _manage(self, method: str, signature: str | None = None, *body: object) -> Any:
        return self._call(_MANAGER, "org.freedesktop.systemd1.Manager", method, signature, *body)

    def _call(
        self, path: str, interface: str, method: str, signature: str | None = None, *body: object
    ) -> Any:
        from jeepney import DBusAddress, DBusErrorResponse, new_method_call
        from jeepney.io.blocking import open_dbus_connection
        from jeepney.wrappers import unwrap_msg

        address = DBusAddress(path, "org.freedesktop.systemd1", interface)
        try:
            self._connection = self._connection or open_dbus_connection("SYSTEM", auth_timeout=_TIMEOUT_S)
            request = new_method_call(address, method, signature, body)
            return unwrap_msg(self._connection.send_and_get_reply(request, timeout=_TIMEOUT_S))
        except DBusErrorResponse as error:
            raise Error(
                f"systemd refused {method}: {' '.join(map(str, error.data)) or error.name}"
            ) from error
        except (OSError, ValueError) as error:
            with suppress(OSError):
                self.close()
            raise Error(
                f"cannot reach systemd over D-Bus: {str(error) or 'no answer'}",
                "try again when it is less busy"
                if isinstance(error, TimeoutError)
                else "install and start dbus",
            ) from error


def _kind(unit: str) -> str:
    return unit.rpartition(".")[2].capitalize()
