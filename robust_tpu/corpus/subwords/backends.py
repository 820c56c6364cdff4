"""The libraries behind a Tokenizer. Each backend has its own copy of the model, set to give the same ids always."""

from __future__ import annotations

import abc
import hashlib
import itertools
import json
from typing import Any, Callable, Iterable, Sequence

from ...base.extras import require
from ...data import parallel

_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
_function_numbers = itertools.count()


class Backend(abc.ABC):
    key: str  # Distinguishes its cached ids from any other tokenizer's.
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


class SentencePiece(Backend):
    def __init__(self, model: bytes) -> None:
        library = require("sentencepiece", extra="sentencepiece", feature="A SentencePiece model")
        self._model, self._processor = model, library.SentencePieceProcessor()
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


class HuggingFace(Backend):
    def __init__(self, description: str | bytes, add_special_tokens: bool) -> None:
        library = require("tokenizers", extra="tokenizers", feature="A tokenizer.json")
        self._description, self._add_special_tokens = description, add_special_tokens
        settings: dict[str, Any] = {**json.loads(description), "truncation": None, "padding": None}
        if settings["model"].get("dropout"):
            settings["model"]["dropout"] = None
        plain = json.dumps(settings)
        tokenizer = library.Tokenizer.from_str(plain)
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since version 1.
        self.key = f"{hashlib.sha256(plain.encode()).hexdigest()} {add_special_tokens}"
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


class Function(Backend):
    """Nothing shows that a function has changed, so only one that the user has named finds its ids again."""

    is_library = False

    def __init__(self, function: Callable[[str], Any], name: str | None) -> None:
        self._function, self.is_known = function, name is not None
        # A restarted script numbers its functions alike, and so replaces its old files instead of adding to them.
        unnamed = f"{getattr(function, '__qualname__', type(function).__name__)} {next(_function_numbers)}"
        self.key = f"named {name}" if self.is_known else f"unnamed {unnamed}"

    def encode(self, texts: list[str]) -> Iterable[Sequence[int]]:
        return map(self._function, texts)
