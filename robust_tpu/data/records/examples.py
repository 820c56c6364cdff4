"""What a serialized record holds, for people."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...base.extras import tensorflow


class Feature(NamedTuple):
    name: str
    type: str  # "int64", "float" or "bytes"; "" if it has no value.
    length: int  # Its values, or in a SequenceExample's list its steps.
    size: int | None  # The bytes of its strings.


def features(record: bytes) -> list[Feature] | None:
    """None unless the record is a tf.train.Example or a SequenceExample."""
    from google.protobuf.message import DecodeError

    try:
        example = tensorflow().train.SequenceExample.FromString(record)  # An Example reads as one with no lists.
    except (DecodeError, UnicodeDecodeError):
        return None
    found = [_describe(name, [feature]) for name, feature in example.context.feature.items()]
    for name, steps in example.feature_lists.feature_list.items():
        found.append(_describe(f"{name}[]", steps.feature)._replace(length=len(steps.feature)))
    return sorted(found) or None


def _describe(name: str, parts: Any) -> Feature:
    """`parts` are tf.train.Features: one, or one for each step of a list."""
    kinds = [part.WhichOneof("kind") for part in parts]
    kind = next(filter(None, kinds), "")
    values = []
    if kind:
        for part in parts:
            values.extend(getattr(part, kind).value)
    size = sum(map(len, values)) if kind == "bytes_list" else None
    return Feature(name, kind[: -len("_list")], len(values), size)
