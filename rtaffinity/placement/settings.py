"""Settings that are a value written to kernel files, such as the idle latency of the critical CPUs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from rtaffinity.errors import Error
from rtaffinity.linux.files import read
from rtaffinity.linux.topology import CPUS
from rtaffinity.model.settings import IDLE_LATENCY, SHIELD, SettingValue
from rtaffinity.placement.actuator import Actuator, Drift, DriftKind, Purpose, WritePass
from rtaffinity.placement.journal import FileEntry, SettingEntry, UndoRecord
from rtaffinity.placement.kernel import Kernel, Mask, read_file, read_value, write_file


class Setting(ABC):
    """Once `class Mine(Setting, name="mine")` is imported, `Placer.apply` takes `{"mine": value}`."""

    kinds: ClassVar[dict[str, "Setting"]] = {}

    def __init_subclass__(cls, name: str) -> None:
        Setting.kinds[name] = cls()

    @abstractmethod
    def files(self, value: SettingValue, cpus: Mask, root: Path) -> Mapping[Path, str]:
        """The text that each file is to hold. `cpus` are those of the critical tasks.

        What a file shows must be fit to be written back to it.
        """

    def parse(self, text: str) -> object:
        """Texts that parse alike are equal. The kernel may show a value in another form than it was given."""
        return text


def idle_latency_file(root: Path, cpu: int) -> Path:
    return root / CPUS / f"cpu{cpu}/power/pm_qos_resume_latency_us"


class IdleLatency(Setting, name=IDLE_LATENCY):
    """The most microseconds that a critical CPU may need to leave an idle state."""

    def files(self, value: SettingValue, cpus: Mask, root: Path) -> Mapping[Path, str]:
        paths = (idle_latency_file(root, cpu) for cpu in sorted(cpus))
        # Here 0 is no limit, and n/a allows only polling. A stricter limit than ours stays.
        return {p: str(value) for p in paths if (us := read(p)).isdecimal() and not 0 < int(us) < int(value)}


def resolve(settings: Mapping[str, SettingValue], cpus: Mask, root: Path) -> dict[str, SettingEntry]:
    if unknown := settings.keys() - Setting.kinds.keys() - {SHIELD}:
        raise Error(f"there is no setting {min(unknown)!r}")
    entries = {name: SettingEntry(value, {}, cpus) for name, value in settings.items()}
    for name in entries.keys() - {SHIELD}:
        files = Setting.kinds[name].files(settings[name], cpus, root)
        entries[name].files = {str(path): text for path, text in files.items()}
    return entries


class SettingFiles(Actuator):
    def __init__(self, kernel: Kernel, record: UndoRecord) -> None:
        super().__init__(kernel, record)
        self._due: dict[str, str | None] = {}

    def plan(self, change: WritePass) -> bool:
        entries, wanted = self._record.files, dict[str, str]()
        for name, setting in self._record.settings.items():
            wanted |= setting.files
            for path in setting.files.keys() - entries.keys():
                with change.step(DriftKind.SETTING, f"read {path} for setting {name}"):
                    entries[path] = FileEntry(name, read_file(path).strip())
        insist = change.purpose is not Purpose.FOLLOW
        self._due = {
            path: wanted.get(path) for path, e in entries.items() if insist or wanted.get(path) != e.given
        }
        return bool(self._due)

    def write(self, change: WritePass) -> None:
        due, self._due = self._due, {}
        for path, text in due.items():
            entry = self._record.files[path]
            target, kind = entry.original if text is None else text, Setting.kinds.get(entry.setting)
            with change.step(DriftKind.SETTING, f"write {target} to {path} for setting {entry.setting}"):
                found = read_value(path)  # None once its device has gone.
                if found not in (None, target) and (text, found) != (entry.given, entry.found):
                    write_file(path, target)
                    found = read_file(path).strip()
                    if kind and kind.parse(found) != kind.parse(target):
                        raise Error(f"the kernel made it {found}")
                if text is None and entry.given is not None:
                    change.released.notes.append(f"{path} is {target} again")
                entry.given, entry.found = text, None if text is None else found

    def tidy_up(self, change: WritePass) -> None:
        record = self._record
        if DriftKind.SETTING not in change.failed:
            wanted = {path for setting in record.settings.values() for path in setting.files}
            record.files = {path: entry for path, entry in record.files.items() if path in wanted}

    def drift(self) -> Iterator[Drift]:
        for path, entry in self._record.files.items():
            if entry.found is not None and (found := read_value(path)) not in (entry.found, None):
                text = f"{path} of setting {entry.setting}: {found} instead of {entry.found}"
                yield Drift(entry.setting, DriftKind.SETTING, text)
