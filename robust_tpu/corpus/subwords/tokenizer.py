"""Tokenizer, which takes a vocabulary's place in ShardedLMDataset."""

from __future__ import annotations

import array
import os
from typing import Any, Iterable, NoReturn

import numpy as np

from ...base import arguments, storage
from ...base.arrays import Array
from ...base.failures import shorten
from ...data import files
from ...errors import CorpusError, RobustTPUError
from . import backends
from .backends import Backend

MAX_BYTES = 1 << 28
END = -1


class Tokenizer:
    """Turns each document into subword ids, followed by the end token. Pass it to `ShardedLMDataset`.

    Sampling, dropout, truncation and padding are switched off on a copy, so the object that you pass does not change.

    Args:
        source: The path of a SentencePiece model or a tokenizer.json of at most 256 MiB, local or in a bucket; an
            object of `sentencepiece` or `tokenizers`, or a fast tokenizer of `transformers`; or a function from a str
            to its ids, which is called on one thread.
        eos: The end token or its id. By default the model's own, or its only token with a usual name for one, such as
            `</s>` or `[SEP]`.
        add_special_tokens: Apply a tokenizer.json's template, which may add tokens such as `<s>` or `[CLS]`.
        name: For a function, the name under which its ids are cached. Change it whenever the function's results change.
            Without one, the corpus is tokenized at every start.

    Raises:
        CorpusError: The file cannot be read, or holds no model.
        ConfigError: An argument is invalid, or the end token is unknown.

    Examples:
        >>> tokenizer = robust_tpu.Tokenizer(lambda text: list(text.encode()), eos=256, name="bytes")
        >>> tokenizer.encode("hi").tolist()
        [104, 105, 256]
    """

    def __init__(
        self, source: Any, *, eos: int | str | None = None, add_special_tokens: bool = False, name: str | None = None
    ) -> None:
        self._backend = backend = _backend(source, bool(add_special_tokens), name)
        if add_special_tokens and not isinstance(backend, backends.HuggingFace):
            arguments.refuse("add_special_tokens", True, "only a tokenizer.json has a template", "Leave it out.")
        if name is not None and backend.is_library:
            arguments.refuse("name", name, "only a function needs one", "Leave it out.")
        self._eos = _end_id(backend, getattr(source, "eos_token_id", None) if eos is None else eos)

    @property
    def size(self) -> int | None:
        """One more than the highest id. None for a function."""
        return self._backend.size

    @property
    def eos(self) -> int:
        """The id of the end token."""
        return self._eos

    def encode(self, text: str) -> Array:
        """Tokenize a document.

        Args:
            text: The document.

        Returns:
            Its ids, followed by the end token.
        """
        ids = encode_all(self._backend, [text])
        ids[-1] = self._eos
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids into text.

        Args:
            ids: Ids of this tokenizer.

        Returns:
            Their text.

        Raises:
            TypeError: The tokenizer was made from a function.
        """
        return self._backend.decode([int(number) for number in ids])


def encode_all(backend: Backend, texts: list[str]) -> Array:
    """The documents' ids in one array, with END after each."""
    joined = array.array("i")
    for ids in backend.encode(texts):
        try:
            if isinstance(ids, np.ndarray) and ids.dtype == np.int32 and ids.ndim == 1:
                joined.frombytes(ids.tobytes())
            else:
                joined.fromlist(ids if isinstance(ids, list) else list(ids))
        except (TypeError, OverflowError):
            _refuse_result(ids)
        joined.append(END)
    result = np.frombuffer(joined, np.int32)
    if np.count_nonzero(result < 0) != len(texts):
        _refuse_result("a negative id")
    return result


def _refuse_result(result: object) -> NoReturn:
    rule = "must return a list of integers from 0 to 2**31 - 1"
    arguments.refuse("the tokenizer's result", shorten(repr(result), 80), rule, "Return the ids of the one text.")


def _backend(source: Any, add_special_tokens: bool, name: str | None) -> Backend:
    source = getattr(source, "backend_tokenizer", source)  # A fast tokenizer of transformers.
    if isinstance(source, (str, os.PathLike)):
        return load_backend(source, add_special_tokens)
    if hasattr(source, "serialized_model_proto"):
        return backends.SentencePiece(source.serialized_model_proto())
    if hasattr(source, "to_str"):
        return backends.HuggingFace(source.to_str(), add_special_tokens)
    if type(source).__name__ == "CompiledTokenizer":  # Only its pickled form has its settings.
        return backends.HuggingFace(source.__reduce__()[1][0], add_special_tokens)
    if not callable(source):
        fix = 'Pass a path such as "sp.model" or "tokenizer.json", an object of their library, or a function.'
        arguments.refuse("source", type(source).__name__, "is not a tokenizer", fix)
    return backends.Function(source, name)


def load_backend(path: storage.PathLike, add_special_tokens: bool) -> Backend:
    file = files.describe(path)
    if file.size > MAX_BYTES:
        raise CorpusError(f"{file.path}: past the limit of {MAX_BYTES:,} bytes. Is it really the tokenizer?")
    with files.Source(file.path) as source:
        content = source.read()
    is_json = file.path.lower().endswith(".json")
    try:
        if is_json:
            return backends.HuggingFace(content, add_special_tokens)
        return backends.SentencePiece(content)
    except RobustTPUError:
        raise
    except Exception as error:  # `tokenizers` raises Exception itself.
        kind = "tokenizer.json" if is_json else "SentencePiece model"
        fix = "Pass a SentencePiece .model file, or a tokenizer.json whose name ends in .json."
        raise CorpusError(f"{file.path}: not a {kind} ({shorten(str(error), 200)}). {fix}") from error


def _end_id(backend: Backend, eos: int | str | None) -> int:
    if eos is None:
        found = backend.end_ids()
        if len(found) != 1:
            rule = f"the tokenizer has {'more than one token' if found else 'no token'} that is known to end a text"
            arguments.refuse("eos", eos, rule, "Pass the end token, or its id.")
        return found[0]
    number = backend.id_of(eos) if isinstance(eos, str) else arguments.integer("eos", eos, minimum=0)
    if number is None or number >= (backend.size or 2**31):
        arguments.refuse("eos", eos, "not among the tokenizer's tokens", "Pass the id of one that is.")
    return number
