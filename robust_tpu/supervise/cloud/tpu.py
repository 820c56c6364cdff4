"""The steps that bring a Cloud TPU back, and the file that keeps its settings while it is deleted."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from typing import NoReturn

from ...base import arguments, causes, storage
from ...base.deadline import Deadline
from ...base.output import log
from ...errors import StallError
from ..poller import Poller
from . import states
from .api import CallFailed, TpuApi, checked_call
from .states import Action, Json, TpuState

FORMAT_VERSION = 2  # Of the settings file. Version 1 has the client's field names, and 2 the service's.
POLL_SECONDS = 10.0
_REPEAT_SECONDS = 60.0  # How often to log that nothing has changed.
_MAX_REFUSALS = 3


class CloudTpu:
    """The TPU called `name`. While it is being recreated, its settings are kept in `model_dir`."""

    def __init__(self, name: str, model_dir: str, *, recreate: bool) -> None:
        self.recreates = recreate
        self._api = TpuApi(name)
        self._label = f"TPU {name.rpartition('/')[2]}"
        name_digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        self._settings_file = storage.join(model_dir, f"robust_tpu_tpu_{name_digest}.json")
        self._operation: str | None = None  # A deletion or creation that is under way.

    def dry_run(self) -> str:
        """What `ensure_ready` would do first. Changes nothing."""
        try:
            state = self._read_state()
        except CallFailed as error:
            self._refuse(f"cannot be read ({error})", "Check the name, the network and the account's rights.")
        lines = [f"{self._describe(state)}. Would {state.action.value}."]
        if state.action is Action.STOP:
            lines.append(state.advice)
        elif state.settings is not None:
            lines.append(json.dumps(state.settings, indent=2, sort_keys=True))
        return "\n".join(lines)

    def ensure_ready(self, timeout: float) -> None:
        """Wait until the TPU is ready. Raises StallError after `timeout` seconds, or ConfigError if it cannot be."""
        deadline = Deadline(timeout, time.monotonic)
        repeat_timer = Deadline(_REPEAT_SECONDS, time.monotonic)
        logged_message = ""
        refusals = 0
        while True:
            try:
                message = self._advance()
            except CallFailed as error:
                message = f"{self._label}: a request failed ({error})"
                if error.refused:
                    refusals += 1
                if refusals >= _MAX_REFUSALS:
                    self._refuse(f"the service refuses the request ({error})", "Check the account's rights.")
            if message is None:
                return
            if deadline.expired:
                cause = causes.TPU._replace(text=message)
                raise StallError(cause.report("waiting for the TPU", deadline.idle, timeout, {}))
            if message != logged_message or repeat_timer.expired:
                logged_message = message
                repeat_timer.restart()
                log.warning("%s.", message)
            time.sleep(min(POLL_SECONDS, timeout / 2))

    def poll_preemption(self) -> Poller[str | None]:
        """A poller that learns of a preemption while the command runs, so that no deadline has to pass first."""
        return Poller(self._label, lambda: self._describe_if_it_needs(Action.RECREATE), None, 3 * POLL_SECONDS)

    def why_unavailable(self) -> str | None:
        """The TPU's state, if the TPU is known to have been taken away."""
        with contextlib.suppress(CallFailed):
            return self._describe_if_it_needs(Action.RECREATE, Action.WAIT)
        return None

    def _describe_if_it_needs(self, *actions: Action) -> str | None:
        state = self._api.read()
        if state.action in actions:
            return self._describe(state)
        return None

    def _describe(self, state: TpuState) -> str:
        return f"{self._label} is {state.description}"

    def _advance(self) -> str | None:
        """Read the TPU's state, and do the next thing. Returns a message for the user, or None once it is ready."""
        if self._check_operation():
            return f"{self._describe(self._api.read())}: waiting for the service"
        state = self._read_state()
        if state.action is Action.RUN:
            self._forget_settings()
            return None
        if state.action is Action.STOP:
            self._refuse(f"is {state.description}", state.advice)
        if state.action is Action.RECREATE:
            activity = self._save_or_delete(state)
        elif state.action is Action.CREATE and state.settings is not None:
            self._operation = self._api.create(state.settings)
            activity = "creating it"
        else:
            activity = "waiting"
        return f"{self._describe(state)}: {activity}"

    def _check_operation(self) -> bool:
        """Returns whether an operation is still under way. One that is done, or whose check raises, is forgotten."""
        operation = self._operation
        self._operation = None
        if operation and not self._api.is_done(operation):
            self._operation = operation
        return self._operation is not None

    def _save_or_delete(self, state: TpuState) -> str:
        """The TPU is deleted only once its settings have been read back from the file, and on a fresh reply."""
        if self._load_settings() != state.settings:
            self._save_settings(state.settings)
            return f"saved its settings in {self._settings_file}"
        if self._api.read() != state:
            return "waiting"
        self._operation = self._api.delete()
        return "deleting it"

    def _read_state(self) -> TpuState:
        """The TPU's state, with the action that the user's flags and the saved settings allow."""
        state = self._api.read()
        if state.action is Action.RECREATE and not self.recreates:
            return TpuState(state.description, Action.STOP, advice="Create it again, or pass --recreate-tpu.")
        if state is states.NOT_FOUND and self.recreates:
            settings = self._load_settings()
            if settings is not None:
                return TpuState(state.description, Action.CREATE, settings)
        return state

    def _forget_settings(self) -> None:
        """Clear the file, so that a TPU that its owner deletes later on stays deleted."""
        try:
            if self.recreates and self._load_settings() is not None:
                self._save_settings(None)
        except CallFailed as error:
            log.warning("Could not clear the saved settings of %s: %s", self._label, error)

    def _load_settings(self) -> Json | None:
        content = checked_call(lambda: storage.read_if_there(self._settings_file))
        if content is None:
            return None
        try:
            return _parse_settings(content)
        except (ValueError, KeyError, TypeError) as error:
            rule = f"its saved settings in {self._settings_file} cannot be read ({error})"
            self._refuse(rule, "Create the TPU yourself if it is gone, and move that file away.")

    def _save_settings(self, settings: Json | None) -> None:
        record = {"version": FORMAT_VERSION, "name": self._api.name, "settings": settings}
        content = json.dumps(record, indent=2).encode()
        checked_call(lambda: storage.write_bytes(self._settings_file, content))

    def _refuse(self, rule: str, fix: str) -> NoReturn:
        arguments.refuse("--cloud-tpu", self._api.name, rule, fix)


def _parse_settings(content: bytes) -> Json | None:
    record = json.loads(content)
    if record["version"] == 1:
        return states.with_json_names(record["settings"])
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"format version {record['version']} needs a later release")
    return record["settings"]
