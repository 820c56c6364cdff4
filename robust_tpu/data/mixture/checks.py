"""Checking a Mixture's arguments: that its datasets can be mixed, and that its weights are shares of a batch."""

from __future__ import annotations

import math
import numbers
import os
from typing import Any, Iterable, Mapping, Sequence, Union

from ...base import arguments
from ...base.failures import printable
from ...base.output import log
from ..batches import Share
from ..records.dataset import ShardedRecordDataset
from ..text.dataset import ShardedLMDataset
from ..text.subwords.encoder import SubwordEncoder
from .schedule import Phase

Dataset = Union[ShardedLMDataset, ShardedRecordDataset]
_ALONE = (0, 1)  # The default host.
_DIGITS = 12  # So that [3, 1] and [0.3, 0.1] are the same weights.


def mixable(given: Any) -> list[Any]:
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


def phases_of(weights: Any, sources: int) -> list[Phase]:
    """From a weight for each source, or from a dict with such weights by their first step."""
    if not isinstance(weights, Mapping):
        return [Phase(0, _shares("weights", weights, sources))]
    for step in weights:
        if isinstance(step, bool) or not isinstance(step, numbers.Integral) or int(step) < 0:
            fix = "For example, pass {0: [3, 1], 8000: [1, 1]}."
            arguments.refuse("weights", weights, f"the key {step!r} is not a step", fix)
    if 0 not in weights:
        arguments.refuse("weights", weights, "has no weights for step 0", "Add the key 0.")
    return [Phase(int(step), _shares(f"weights[{step}]", weights[step], sources)) for step in sorted(weights)]


def _shares(field: str, given: Any, sources: int) -> dict[int, float]:
    weights = list(given) if isinstance(given, Iterable) else []
    if len(weights) != sources or not all(map(_is_weight, weights)):
        rule = f"must be {sources} finite numbers of at least 0, one for each source"
        arguments.refuse(field, given, rule, f"For equal shares, pass {[1] * sources}.")
    total = math.fsum(weights)
    if not total:
        arguments.refuse(field, given, "every weight is 0", "Give at least one source a weight.")
    return {number: float(f"{float(weight) / total:.{_DIGITS}g}") for number, weight in enumerate(weights) if weight}


def _is_weight(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
