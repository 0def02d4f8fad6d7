"""This module makes volumes into folders.

A process has no mounts, so the paths that it is given are rewritten.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from epd_operator.local.objects import CannotRun, Manifest, Objects

# Programs use these without being told, and a user's model may really lie under /tmp.
_THE_MACHINES_OWN = ("/tmp", "/dev/shm")


class Mounts:
    """This maps one container's mount paths to folders on this machine."""

    def __init__(self, container: Manifest, folders: Mapping[str, Path], temporary: Path) -> None:
        self._folders: dict[str, str] = {}
        for mount in container.get("volumeMounts", []):
            path, folder = mount["mountPath"].rstrip("/"), folders.get(mount["name"])
            if folder is None:
                raise CannotRun(f"the container {container['name']} mounts {mount['name']!r}, which is not a volume")
            if path in _THE_MACHINES_OWN and folder.is_relative_to(temporary):
                continue
            folder /= mount.get("subPath", "")
            if not folder.exists():
                folder.mkdir(parents=True)
            self._folders[path] = str(folder)
        longest_first = "|".join(map(re.escape, sorted(self._folders, key=len, reverse=True))) or "(?!)"
        self._paths = re.compile(rf"""(?:\A|(?<=[\s=:,"'\[])|(?<=file://))(?:{longest_first})(?=[\s/:,"'\]]|\Z)""")

    def rewrite(self, text: str) -> str:
        """Replace each mount path that stands alone, after `=`, in a list or inside JSON."""
        return self._paths.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        folder = self._folders[match[0]]
        in_json = match.string[: match.start()].endswith('"')
        return json.dumps(folder, ensure_ascii=False)[1:-1] if in_json else folder


def make_folder(volume: Manifest, own: Path, claims: Path, objects: Objects) -> Path:
    """Return the folder for a volume: under `own` if it is the pod's alone, under `claims` if pods share it."""
    if "hostPath" in volume:
        return _host_path(volume["hostPath"])
    claim = volume.get("persistentVolumeClaim")
    folder: Path = claims / claim["claimName"] if claim else own / volume["name"]
    folder.mkdir(parents=True, exist_ok=True)
    if "secret" in volume:
        _fill(folder, "Secret", volume["secret"]["secretName"], volume["secret"], objects)
    elif "configMap" in volume:
        _fill(folder, "ConfigMap", volume["configMap"]["name"], volume["configMap"], objects)
    elif kinds := volume.keys() - {"name", "emptyDir", "persistentVolumeClaim"}:
        raise CannotRun(
            f"the volume {volume['name']!r} is of the kind {min(kinds)}, which needs a cluster; use hostPath"
        )
    return folder


def _host_path(source: Manifest) -> Path:
    path = Path(source["path"])
    if not path.exists():
        if source.get("type", "") not in ("", "DirectoryOrCreate"):
            raise CannotRun(f"the hostPath {path} does not exist")
        path.mkdir(parents=True)
    return path


def _fill(folder: Path, kind: str, name: str, source: Manifest, objects: Objects) -> None:
    optional = source.get("optional", False)
    items = source.get("items") or [{"key": key, "path": key} for key in objects.data(kind, name, optional)]
    for item in items:
        file = (folder / item["path"]).resolve()
        if folder.resolve() not in file.parents:
            raise CannotRun(f"{item['path']!r} of the {kind} {name!r} is not a file inside its volume")
        if (content := objects.entry(kind, name, item["key"], optional)) is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
