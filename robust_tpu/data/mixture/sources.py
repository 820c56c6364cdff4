"""Checking that some datasets can be mixed."""

from __future__ import annotations

import os
from typing import Any, Iterable, Sequence, Union

from ...base import arguments
from ...base.failures import printable
from ...base.output import log
from ..batches import Share
from ..records.dataset import ShardedRecordDataset
from ..text.dataset import ShardedLMDataset
from ..text.subwords.encoder import SubwordEncoder

Dataset = Union[ShardedLMDataset, ShardedRecordDataset]
_ALONE = (0, 1)  # The default host.


def checked(given: Any) -> list[Any]:
    sources = list(given) if isinstance(given, Iterable) else []
    is_text = all(isinstance(source, ShardedLMDataset) for source in sources)
    is_records = all(isinstance(source, ShardedRecordDataset) for source in sources)
    if not sources or not (is_text or is_records):
        kinds = [type(source).__name__ for source in sources] or type(given).__name__
        rule = "must be a list of ShardedLMDatasets, or one of ShardedRecordDatasets"
        arguments.refuse("sources", kinds, rule, "Pass datasets of one kind.")
    for number, source in enumerate(sources):
        if source._batches.padded:
            rule = "would put padding in the middle of a mixture"
            arguments.refuse(f"sources[{number}].pad_last_batch", True, rule, "Leave it out.")
    if is_text:
        _check_text(sources)
    return sources


def _check_text(sources: Sequence[ShardedLMDataset]) -> None:
    one_token = Share(1, *_ALONE)
    first = sources[0]._batches
    for number, source in enumerate(sources):
        if source._start_step:
            rule = "a mixture decides where each source goes on"
            arguments.refuse(f"sources[{number}].start_step", source._start_step, rule, "Pass it to iter_batches.")
        spec = source._batches.spec(one_token)
        if spec != first.spec(one_token):
            rule = f"its batches differ in keys or shapes from those of sources[0], {sorted(first.spec(one_token))}"
            fix = "Give all sources the same segments, bidirectional and kind of vocabulary."
            arguments.refuse(f"sources[{number}]", sorted(spec), rule, fix)
    if len(set(map(_vocabulary_of, sources))) > 1:
        log.warning("The mixture's sources have different vocabularies or tokenizers, so an id has several meanings.")


def _vocabulary_of(source: ShardedLMDataset) -> str | None:
    encoder = source._batches.encoder
    if not isinstance(encoder, SubwordEncoder):
        return encoder.describe()
    return encoder.backend.key if encoder.backend.is_library else None  # Two functions cannot be compared.


def common_host(host: tuple[int, int], sources: Sequence[Dataset]) -> tuple[int, int]:
    """The host may be given to the mixture, to its sources, or to both."""
    for number, source in enumerate(sources):
        if host == _ALONE:
            host = source._host
        if source._host not in (host, _ALONE):
            rule = f"it is host {source._host[0]} of {source._host[1]}, and the mixture is host {host[0]} of {host[1]}"
            fix = "Give host_index and host_count to the Mixture alone."
            arguments.refuse(f"sources[{number}].host_index", source._host[0], rule, fix)
    return host


def name_of(source: Dataset) -> str:
    """What the paths of its files begin with."""
    paths = source.shards
    return printable(paths[0] if len(paths) == 1 else f"{os.path.commonprefix(paths)}*")  # noqa: RUF071 - not a folder
