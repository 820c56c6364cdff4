"""Device names, as `tf.device` and then the runtime read them.

`tf.device` splits a name leniently and writes it out again. The runtime's strict parser sees only that second form.
"""

from __future__ import annotations

import re
from typing import Iterator, NoReturn

from ..base import arguments
from ..errors import ConfigError, Problem
from .problems import error

NAME = re.compile("[A-Za-z][A-Za-z0-9_]*")
NAME_RULE = "holds only ASCII letters, digits and '_', and starts with a letter"

_SHORT_TYPES = ("CPU", "GPU", "TPU", "CUSTOM", "EPU")  # These need no "device:" before them.
_LARGEST_NUMBER = 2**64 - 1
_FORM = "/job:NAME/replica:N/task:N/device:TYPE:N"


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
    parts: dict[str, str] = {}
    faults: dict[str, Problem] = {}
    for column, text in _components(spec):
        kind = text.partition(":")[0] if re.match("(job|replica|task):", text) else "device"
        try:
            part = _READERS[kind](text.split(":"))
            if kind == "device" and kind in parts:
                raise _BadPart("a name holds only one device", "Remove one of them.")
            parts[kind] = part
            faults.pop(kind, None)  # The last job, replica or task replaces the earlier ones.
        except _BadPart as bad:
            rule, fix = bad.args
            replaceable = kind != "device" and text.count(":") == 1
            rule = f"in {text!r} at column {column}, {rule}"
            faults[kind if replaceable else str(column)] = error("bad-device-spec", "spec", spec, rule, fix)
    if faults:
        raise ConfigError(faults.values())
    return "".join(parts.get(kind, "") for kind in _READERS)


def nearest_valid_name(name: str) -> str:
    """The valid job or device type name that is nearest to `name`."""
    return re.sub("[^A-Za-z0-9_]+", "_", name).lstrip("0123456789_").rstrip("_") or "worker"


class _BadPart(Exception):
    """A malformed part of a device name. Its arguments are a rule and a fix."""


def _components(spec: str) -> Iterator[tuple[int, str]]:
    """The parts between slashes, each with its column. TensorFlow drops one that starts with a colon."""
    return ((match.start() + 1, match[0]) for match in re.finditer("[^/]+", spec) if match[0][0] != ":")


def _job(words: list[str]) -> str:
    if len(words) != 2:
        _unknown_form()
    return f"/job:{_name(words[1], 'job name')}"


def _numbered(words: list[str]) -> str:
    if len(words) != 2:
        _unknown_form()
    return f"/{words[0]}:{_number(words[1])}"


def _device(words: list[str]) -> str:
    if len(words) <= 2 and words[0].upper() in _SHORT_TYPES:
        device_type, index = words[0].upper(), words[1] if len(words) == 2 else "*"
    elif len(words) == 3 and words[0] == "device":
        device_type, index = words[1].upper() if words[1] in ("cpu", "gpu") else words[1], words[2]
    else:
        _unknown_form()
    return f"/device:{_name(device_type, 'device type')}:{index if index == '*' else _number(index)}"


def _name(text: str, what: str) -> str:
    if text != "*" and not NAME.fullmatch(text):
        raise _BadPart(f"a {what} {NAME_RULE}", f"Use a name such as {nearest_valid_name(text)!r}.")
    return text


def _number(text: str) -> int:
    try:
        number = int(text)  # As TensorFlow does, so "+1" and " 1" pass.
    except ValueError:
        number = -1
    if not 0 <= number <= _LARGEST_NUMBER:
        raise _BadPart(f"{text!r} is not an integer from 0 to 2**64 - 1", "Use an index such as 0.")
    return number


def _unknown_form() -> NoReturn:
    raise _BadPart("the form is unknown", f"Use parts of {_FORM}.")


_READERS = {"job": _job, "replica": _numbered, "task": _numbered, "device": _device}
