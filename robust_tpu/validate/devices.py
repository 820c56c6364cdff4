"""Device names, as `tf.device` and then the runtime read them.

`tf.device` splits a name leniently and writes it out again. The runtime's strict parser sees only that second form.
"""

from __future__ import annotations

import re

from ..base import arguments
from ..errors import ConfigError, Problem
from .problems import error

NAME = re.compile("[A-Za-z][A-Za-z0-9_]*")
NAME_RULE = "holds only ASCII letters, digits and '_', and starts with a letter"

_TYPES_WITHOUT_PREFIX = ("CPU", "GPU", "TPU", "CUSTOM", "EPU")  # These need no "device:" before them.
_LARGEST_NUMBER = 2**64 - 1
_KINDS = ("job", "replica", "task", "device")  # The parts of a name, in their canonical order.


def validate_device_spec(spec: str) -> str:
    """Check a device name, without importing TensorFlow.

    It accepts exactly the names that TensorFlow 2 accepts in `tf.device` and then in a run. It does not check that the
    device exists.

    Args:
        spec: The name.

    Returns:
        Its canonical form.

    Raises:
        ConfigError: The name is malformed. The error gives each bad part and its column.

    Examples:
        >>> robust_tpu.validate_device_spec("task:0/job:worker/tpu:1")
        '/job:worker/task:0/device:TPU:1'
    """
    if not isinstance(spec, str):
        arguments.refuse("spec", spec, "must be a string", "For a tf.DeviceSpec, pass its to_string().")
    parts: dict[str, str] = {}  # By kind, in canonical form.
    # A later job, replica or task replaces an earlier one, even one with a bad value. Such a fault is kept under its
    # kind, so that it can be withdrawn. Any other fault is kept under its column.
    faults: dict[str | int, Problem] = {}
    for match in re.finditer("[^/]+", spec):
        text = match[0]
        if text.startswith(":"):  # TensorFlow drops such a part.
            continue
        column = match.start() + 1
        kind = _kind_of(text)
        try:
            part = _read_part(kind, text.split(":"))
            if kind == "device" and kind in parts:
                raise _BadPart("a name holds only one device", "Remove one of them.")
        except _BadPart as bad:
            is_replaceable = kind != "device" and text.count(":") == 1
            key = kind if is_replaceable else column
            faults[key] = error("bad-device-spec", "spec", spec, f"in {text!r} at column {column}, {bad.rule}", bad.fix)
        else:
            parts[kind] = part
            faults.pop(kind, None)
    if faults:
        raise ConfigError(faults.values())
    return "".join(parts.get(kind, "") for kind in _KINDS)


def nearest_valid_name(name: str) -> str:
    """The valid job or device type name that is nearest to `name`."""
    with_valid_characters = re.sub("[^A-Za-z0-9_]+", "_", name)
    trimmed = with_valid_characters.lstrip("0123456789_").rstrip("_")
    return trimmed or "worker"


class _BadPart(Exception):
    """A malformed part of a device name."""

    def __init__(self, rule: str, fix: str) -> None:
        super().__init__(rule, fix)
        self.rule = rule
        self.fix = fix


def _unknown_form() -> _BadPart:
    return _BadPart("the form is unknown", "Use parts of /job:NAME/replica:N/task:N/device:TYPE:N.")


def _kind_of(text: str) -> str:
    if text.startswith(("job:", "replica:", "task:")):
        return text.partition(":")[0]
    return "device"


def _read_part(kind: str, words: list[str]) -> str:
    """The canonical form of one part, given the words between its colons."""
    if kind == "device":
        return _read_device(words)
    if len(words) != 2:
        raise _unknown_form()
    if kind == "job":
        _check_name(words[1], "job name")
        return f"/job:{words[1]}"
    return f"/{kind}:{_read_number(words[1])}"


def _read_device(words: list[str]) -> str:
    if len(words) <= 2 and words[0].upper() in _TYPES_WITHOUT_PREFIX:
        device_type = words[0].upper()
        index = words[1] if len(words) == 2 else "*"
    elif len(words) == 3 and words[0] == "device":
        _, device_type, index = words
        if device_type in ("cpu", "gpu"):
            device_type = device_type.upper()
    else:
        raise _unknown_form()
    _check_name(device_type, "device type")
    if index != "*":
        index = str(_read_number(index))
    return f"/device:{device_type}:{index}"


def _check_name(text: str, what: str) -> None:
    if text != "*" and not NAME.fullmatch(text):
        raise _BadPart(f"a {what} {NAME_RULE}", f"Use a name such as {nearest_valid_name(text)!r}.")


def _read_number(text: str) -> int:
    try:
        number = int(text)  # As TensorFlow does, so "+1" and " 1" pass.
    except ValueError:
        number = None
    if number is None or not 0 <= number <= _LARGEST_NUMBER:
        raise _BadPart(f"{text!r} is not an integer from 0 to 2**64 - 1", "Use an index such as 0.")
    return number
