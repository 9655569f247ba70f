"""The names of Docker and Podman containers, from the engines' own records.

Their sockets and commands can hang, and Podman has no daemon to ask. A file answers at once.
"""

import json
import pwd
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from rtaffinity.tasks.cgroups import Cgroups
from rtaffinity.tasks.files import Version, version_of

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)
Names = dict[str, tuple[str, ...]]
Parser = Callable[[bytes], Names]


class ContainerNames:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._docker = ["/var/lib/docker", "/var/snap/docker/common/var-lib-docker"]
        self._podman = ["/var/lib/containers/storage"]
        with suppress(*_UNREADABLE):
            self._docker.append(json.loads((root / "etc/docker/daemon.json").read_bytes())["data-root"])
        with suppress(*_UNREADABLE):
            settings = tomllib.loads((root / "etc/containers/storage.conf").read_text())
            self._podman.append(settings["storage"]["graphroot"])
        self._records: dict[str, list[tuple[Path, Parser]]] = {}
        self._read: dict[Path, tuple[Version, Names]] = {}
        self.names: Names = {}
        """The names of the running containers, by id."""

    def refresh(self, running: Iterable[Cgroups]) -> bool:
        """Returns whether any name has changed."""
        owners = {cgroups.container_id: cgroups.uid for cgroups in running if cgroups.container_id}
        self._records = {id_: self._records.get(id_) or self._locate(id_, uid) for id_, uid in owners.items()}
        files = {path: parse for records in self._records.values() for path, parse in records}
        self._read = {path: self._load(path, parse) for path, parse in files.items()}
        before = self.names
        self.names = {
            id_: tuple(name for path, _ in records for name in self._read[path][1].get(id_, ()))
            for id_, records in self._records.items()
        }
        return self.names != before

    def _load(self, path: Path, parse: Parser) -> tuple[Version, Names]:
        version = version_of(path)
        known_version, names = self._read.get(path, (None, {}))
        if version != known_version:
            with suppress(*_UNREADABLE):
                names = parse(path.read_bytes())
        return version, names

    def _locate(self, id_: str, uid: int | None) -> list[tuple[Path, Parser]]:
        docker, podman = list(self._docker), list(self._podman)
        if uid:
            with suppress(KeyError):
                home = pwd.getpwuid(uid).pw_dir
                docker.append(f"{home}/.local/share/docker")
                podman.append(f"{home}/.local/share/containers/storage")
        records: list[tuple[Path, Parser]] = []
        for folder in docker:
            for path in (self._root / folder.lstrip("/")).glob(f"containers/{id_}/config.v2.json"):
                records.append((path, _parse_docker))
        for folder in podman:
            # Containers run with --rm are in volatile-containers.json.
            for path in (self._root / folder.lstrip("/")).glob("*-containers/*containers.json"):
                records.append((path, _parse_podman))
        return records


def _parse_docker(content: bytes) -> Names:
    record = json.loads(content)
    return {record["ID"]: (record["Name"].removeprefix("/"),)}


def _parse_podman(content: bytes) -> Names:
    return {record["id"]: tuple(record.get("names", ())) for record in json.loads(content)}
