"""Tokenizer, which takes a vocabulary's place in ShardedLMDataset."""

from __future__ import annotations

import array
from typing import Any, Iterable, NoReturn

import numpy as np

from ....base import arguments
from ....base.arrays import Array
from ....base.failures import shorten
from ....base.output import log
from . import backends, loading
from .backends import Backend

END = -1


class Tokenizer:
    """Turns each document into subword ids, followed by the end token. Pass it to `ShardedLMDataset`.

    Sampling, dropout, truncation and padding are switched off on a copy, so the object that you pass does not change.

    Args:
        source: The path of a SentencePiece model or a tokenizer.json of at most 256 MiB, or of a model's folder that
            holds one, local or in a bucket; an object of `sentencepiece` or `tokenizers`, or a fast tokenizer of
            `transformers`; or a function from a str to its ids, which is called on one thread.
        eos: The end token or its id. By default the model's own, or its only token with a usual name for one, such as
            `</s>` or `[SEP]`.
        bos: The token or id with which each document starts, or True for the model's own. It is not added where the
            template or the text already begins with it, nor if it is the end token, which already opens a document.
        add_special_tokens: Apply a tokenizer.json's template, which may add tokens such as `<s>` or `[CLS]`.
        name: For a function, the name under which its ids are cached. Change it whenever the function's results change.
            Without one, the corpus is tokenized at every start.

    Raises:
        CorpusError: The file cannot be read, or holds no model.
        ConfigError: An argument is invalid, or the end or start token is unknown.

    Examples:
        >>> tokenizer = robust_tpu.Tokenizer(lambda text: list(text.encode()), eos=256, name="bytes")
        >>> tokenizer.encode("hi").tolist()
        [104, 105, 256]
    """

    def __init__(
        self,
        source: Any,
        *,
        eos: int | str | None = None,
        bos: bool | int | str = False,
        add_special_tokens: bool = False,
        name: str | None = None,
    ) -> None:
        model = loading.load(source, bool(add_special_tokens), name)
        self._backend = backend = model.backend
        if add_special_tokens and not isinstance(backend, backends.HuggingFace):
            arguments.refuse("add_special_tokens", True, "only a tokenizer.json has a template", "Leave it out.")
        if name is not None and backend.is_library:
            arguments.refuse("name", name, "only a function needs one", "Leave it out.")
        self._eos = model.end_id(eos)
        self._bos = model.start_id(bos)
        self._added_bos = loading.start_token_to_add(self._bos, self._eos)
        self._warn_of_template(bool(add_special_tokens))

    def _warn_of_template(self, is_applied: bool) -> None:
        before, after = self._backend.template
        if is_applied and after[-1:] == [self._eos]:
            also = " and pass bos=True" if before else ""
            log.warning(
                "The tokenizer's template ends in the end token, so each document gets it twice. For a new run, drop "
                "add_special_tokens%s.",
                also,
            )
        expects_start = bool(before) and before[0] != self._eos and not after
        if expects_start and not is_applied and self._bos is None:
            log.warning("The tokenizer's model expects a start token, which no document gets. For it, pass bos=True.")

    @property
    def size(self) -> int | None:
        """One more than the highest id. None for a function."""
        return self._backend.size

    @property
    def eos(self) -> int:
        """The id of the end token."""
        return self._eos

    @property
    def bos(self) -> int | None:
        """The id of the start token, if one was asked for."""
        return self._bos

    def encode(self, text: str) -> Array:
        """Tokenize a document.

        Args:
            text: The document.

        Returns:
            Any start token, its ids, and the end token.
        """
        ids = encode_all(self._backend, [text], self._added_bos)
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


def encode_all(backend: Backend, texts: list[str], bos: int | None) -> Array:
    """The documents' ids in one array, with `bos` before each and END after each."""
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
    return result if bos is None else _with_start_token(result, bos)


def _with_start_token(ids: Array, bos: int) -> Array:
    """A template may add one to a text that begins with one, so all that are there make way for a single one."""
    places = np.arange(len(ids))
    is_first = np.roll(ids == END, 1)
    last_first = np.maximum.accumulate(places * is_first)
    last_other = np.maximum.accumulate(np.where(ids == bos, -1, places))
    kept = ids[last_other >= last_first]
    return np.insert(kept, np.flatnonzero(np.roll(kept == END, 1)), bos)


def _refuse_result(result: object) -> NoReturn:
    rule = "must return a list of integers from 0 to 2**31 - 1"
    arguments.refuse("the tokenizer's result", shorten(repr(result), 80), rule, "Return the ids of the one text.")
