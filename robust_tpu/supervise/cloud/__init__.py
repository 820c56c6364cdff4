"""Waiting for a Cloud TPU, and creating it again after a preemption."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from typing import Any, NoReturn

from ...base import arguments, causes, storage
from ...base.deadline import Deadline
from ...base.output import log
from ...errors import StallError
from ..poller import Poller
from . import states
from .api import CallFailed, TpuApi, TpuState, bounded, with_json_names
from .states import Action

FORMAT_VERSION = 2  # Version 1 has the client's field names, and 2 the service's.
POLL_SECONDS = 10.0
_REPEAT_SECONDS = 60.0  # How often to say that nothing has changed.
_MAX_REFUSALS = 3


class CloudTpu:
    """The TPU called `name`. While it is being recreated, its settings are kept in `model_dir`."""

    def __init__(self, name: str, model_dir: str, *, recreate: bool) -> None:
        self._api = TpuApi(name)
        self.recreates = recreate
        self._label = f"TPU {name.rpartition('/')[2]}"
        self._file = storage.join(model_dir, f"robust_tpu_tpu_{hashlib.sha256(name.encode()).hexdigest()[:12]}.json")
        self._operation: str | None = None  # A deletion or creation that is under way.

    def dry_run(self) -> str:
        """What `bring_back` would do first. Changes nothing."""
        try:
            reading = self._read()
        except CallFailed as error:
            self._refuse(f"cannot be read ({error})", "Check the name, the network and the account's rights.")
        lines = [f"{self._label} is {reading.state}. Would {reading.action.value}."]
        if reading.action is Action.STOP:
            lines.append(reading.advice)
        elif reading.settings is not None:
            lines.append(json.dumps(reading.settings, indent=2, sort_keys=True))
        return "\n".join(lines)

    def bring_back(self, timeout: float) -> None:
        """Wait until the TPU is ready. Raises StallError after `timeout` seconds, or ConfigError if it cannot be."""
        deadline, repeat = Deadline(timeout, time.monotonic), Deadline(_REPEAT_SECONDS, time.monotonic)
        said, refusals = "", 0
        while True:
            try:
                news = self._step()
            except CallFailed as error:
                news = f"{self._label}: a request failed ({error})"
                refusals += error.refused
                if refusals >= _MAX_REFUSALS:
                    self._refuse(f"the service refuses the request ({error})", "Check the account's rights.")
            if news is None:
                return
            if deadline.expired:
                raise StallError(
                    causes.TPU._replace(text=news).report("waiting for the TPU", deadline.idle, timeout, {})
                )
            if news != said or repeat.expired:
                said = news
                repeat.restart()
                log.warning("%s.", news)
            time.sleep(min(POLL_SECONDS, timeout / 2))

    def poll_preemption(self) -> Poller[str | None]:
        """Learns of a preemption while the command runs, so that no deadline has to pass first."""
        return Poller(self._label, lambda: self._state_if(Action.RECREATE), None, 3 * POLL_SECONDS)

    def why_unavailable(self) -> str | None:
        """The TPU's state, if it is known to have been taken away."""
        with contextlib.suppress(CallFailed):
            return self._state_if(Action.RECREATE, Action.WAIT)
        return None

    def _state_if(self, *actions: Action) -> str | None:
        reading = self._api.read()
        return f"{self._label} is {reading.state}" if reading.action in actions else None

    def _step(self) -> str | None:
        """Look at the TPU, and do the one next thing. Returns what to tell the user, or None when it is ready."""
        operation, self._operation = self._operation, None
        if operation and not self._api.is_done(operation):
            self._operation = operation
            return f"{self._label} is {self._api.read().state}: waiting for the service"
        reading = self._read()
        state = f"{self._label} is {reading.state}"
        if reading.action is Action.RUN:
            self._forget_settings()
            return None
        if reading.action is Action.STOP:
            self._refuse(f"is {reading.state}", reading.advice)
        if reading.action is Action.RECREATE:
            # So it is deleted only with its settings read back from the file, and on a reply that is fresh.
            if self._saved_settings() != reading.settings:
                self._save(reading.settings)
                return f"{state}: saved its settings in {self._file}"
            if self._api.read() == reading:
                self._operation = self._api.delete()
                return f"{state}: deleting it"
        if reading.action is Action.CREATE and reading.settings is not None:
            self._operation = self._api.create(reading.settings)
            return f"{state}: creating it"
        return f"{state}: waiting"

    def _read(self) -> TpuState:
        """The TPU's state, with the action that the user's flags and the saved settings allow."""
        reading = self._api.read()
        if reading.action is Action.RECREATE and not self.recreates:
            return TpuState(reading.state, Action.STOP, advice="Create it again, or pass --recreate-tpu.")
        if reading.state == states.MISSING and self.recreates:
            settings = self._saved_settings()
            if settings is not None:
                return TpuState(reading.state, Action.CREATE, settings)
        return reading

    def _forget_settings(self) -> None:
        """A TPU that its owner deletes later on must stay deleted."""
        try:
            if self.recreates and self._saved_settings() is not None:
                self._save(None)
        except CallFailed as error:
            log.warning("Could not clear the saved settings of %s: %s", self._label, error)

    def _saved_settings(self) -> dict[str, Any] | None:
        content = bounded(lambda: storage.read_if_there(self._file))
        try:
            return None if content is None else _settings_in(content)
        except (ValueError, KeyError, TypeError) as error:
            rule = f"its saved settings in {self._file} cannot be read ({error})"
            self._refuse(rule, "Create the TPU yourself if it is gone, and move that file away.")

    def _save(self, settings: dict[str, Any] | None) -> None:
        record = json.dumps({"version": FORMAT_VERSION, "name": self._api.name, "settings": settings}, indent=2)
        bounded(lambda: storage.write_bytes(self._file, record.encode()))

    def _refuse(self, rule: str, fix: str) -> NoReturn:
        arguments.refuse("--cloud-tpu", self._api.name, rule, fix)


def _settings_in(content: bytes) -> dict[str, Any] | None:
    record = json.loads(content)
    if record["version"] == 1:
        return with_json_names(record["settings"])
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"format version {record['version']} needs a later release")
    return record["settings"]
