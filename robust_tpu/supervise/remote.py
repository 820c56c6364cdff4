"""Follows a command that runs on another machine, through the status that it writes in the model folder."""

from __future__ import annotations

from ..model_dir import status
from ..model_dir.folder import ModelFolder
from ..model_dir.status import HostStatus


class Remote:
    """Follows a run that began during the attempt and has heartbeats: on a pod, the first host that still writes."""

    def __init__(self, folder: ModelFolder, own_run: str) -> None:
        self._folder = folder
        self._others = {f"run-{own_run}.json", *(name for name in folder.statuses if name.startswith("run-"))}
        self._seen = dict(folder.statuses)

    def read(self) -> HostStatus | None:
        """The latest status, if there is a new one."""
        listed, seen = self._folder.statuses, self._seen
        self._seen = listed
        names = [name for name in listed if listed[name] != seen.get(name) and name.startswith(("host-", "run-"))]
        for name in sorted(set(names) - self._others, key=lambda name: (len(name), name))[:2]:
            found = status.read(HostStatus, self._folder.path, name)
            if found and (found.phase or found.step is not None) and not found.evaluator and not found.relays:
                return found
        return None
