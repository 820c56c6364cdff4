"""The libraries behind a Tokenizer. Each backend has its own copy of the model, set to give the same ids always."""

from __future__ import annotations

import abc
import hashlib
import itertools
import json
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ....base.extras import require
from ... import parallel

_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
_START_TOKENS = ("<s>", "<|begin_of_text|>", "<|startoftext|>", "<bos>", "<BOS>", "[BOS]", "[CLS]")
_NO_EFFECT_ON_IDS = ("version", "decoder", "trim_offsets")
_function_numbers = itertools.count()


class Backend(abc.ABC):
    key: str  # Distinguishes its cached ids from any other tokenizer's.
    former_key: str | None = None  # Under which a release stored them.
    template: tuple[list[int], list[int]] = ([], [])  # The ids that the model would put before and after a text.
    size: int | None = None
    is_library = True  # Then it can be sent to another process, and called on several threads.
    is_known = True  # Whether `key` means the same in a later process.

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> Iterable[Sequence[int]]: ...

    def decode(self, ids: list[int]) -> str:
        raise TypeError("A Tokenizer that is made of a function cannot decode.")

    def id_of(self, token: str) -> int | None:
        return None

    def end_ids(self) -> list[int]:
        """Of the tokens that look like an end of text."""
        return [number for number in map(self.id_of, _END_TOKENS) if number is not None]

    def start_ids(self) -> list[int]:
        """Of the tokens that look like a start of text."""
        return self.template[0][:1] or [number for number in map(self.id_of, _START_TOKENS) if number is not None]


class SentencePiece(Backend):
    def __init__(self, model: bytes) -> None:
        library = require("sentencepiece", extra="sentencepiece", feature="A SentencePiece model")
        self._model = model
        self._processor = library.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.key, self.size = hashlib.sha256(model).hexdigest(), self._processor.get_piece_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)

    def encode(self, texts: list[str]) -> Iterable[Sequence[int]]:
        encode = getattr(self._processor, "encode_as_numpy", self._processor.encode)  # It makes no Python ints.
        return encode(texts, num_threads=parallel.cores())

    def decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def id_of(self, token: str) -> int | None:
        number = self._processor.piece_to_id(token)
        return number if self._processor.id_to_piece(number) == token else None

    def end_ids(self) -> list[int]:
        return [self._processor.eos_id()] if self._processor.eos_id() >= 0 else []

    def start_ids(self) -> list[int]:
        return [self._processor.bos_id()] if self._processor.bos_id() >= 0 else []


class HuggingFace(Backend):
    def __init__(self, description: str | bytes, add_special_tokens: bool) -> None:
        library = require("tokenizers", extra="tokenizers", feature="A tokenizer.json")
        self._description = description
        self._add_special_tokens = add_special_tokens
        settings: dict[str, Any] = {**json.loads(description), "truncation": None, "padding": None}
        if settings["model"].get("dropout"):
            settings["model"]["dropout"] = None
        plain = json.dumps(settings)
        tokenizer = library.Tokenizer.from_str(plain)
        spelled_out = tokenizer.to_str()
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since version 1.
        self.key = _digest_of_effect(spelled_out, add_special_tokens)
        self.former_key = f"{hashlib.sha256(plain.encode()).hexdigest()} {add_special_tokens}"
        self.template = _template_ids(self._tokenizer)
        self.size = max(self._tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._description, self._add_special_tokens)

    def encode(self, texts: list[str]) -> Iterable[Sequence[int]]:
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)  # It keeps no offsets.
        return (encoding.ids for encoding in encode(texts, add_special_tokens=self._add_special_tokens))

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


def _digest_of_effect(description: str, add_special_tokens: bool) -> str:
    """The same for every way in which files and versions of the library write down one tokenizer."""
    # The last digit of a score changes each time that the library reads and writes it.
    settings = json.loads(description, parse_float=lambda number: float(np.float32(number)))
    if not add_special_tokens:
        settings["post_processor"] = None
    model = settings["model"]
    vocab = model.pop("vocab", None)
    merges = [_as_pair(merge) for merge in model.pop("merges", ())]
    effect = [vocab, merges, _without_defaults(settings)]
    return hashlib.sha256(json.dumps(effect, sort_keys=True).encode()).hexdigest()


def _as_pair(merge: str | list[str]) -> list[str]:
    """Earlier versions of the library write a merge as one string."""
    return merge.split(" ") if isinstance(merge, str) else merge


def _without_defaults(value: Any) -> Any:
    """A setting that is null, false or empty means the same as its absence in an earlier version's file."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if item and key not in _NO_EFFECT_ON_IDS}
    return value


def _template_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer's template puts before and after a text."""
    try:
        text = list(tokenizer.encode("a", add_special_tokens=False).ids)
        framed = list(tokenizer.encode("a", add_special_tokens=True).ids)
    except Exception:  # `tokenizers` raises Exception itself, if it has neither this word nor an unknown token.
        return [], []
    start = framed.index(text[0]) if text else 0
    return framed[:start], framed[start + len(text) :]


class Function(Backend):
    """Nothing shows that a function has changed, so only one that the user has named finds its ids again."""

    is_library = False

    def __init__(self, function: Callable[[str], Any], name: str | None) -> None:
        self._function = function
        self.is_known = name is not None
        # A restarted script numbers its functions alike, and so replaces its old files instead of adding to them.
        unnamed = f"{getattr(function, '__qualname__', type(function).__name__)} {next(_function_numbers)}"
        self.key = f"named {name}" if self.is_known else f"unnamed {unnamed}"

    def encode(self, texts: list[str]) -> Iterable[Sequence[int]]:
        return map(self._function, texts)
