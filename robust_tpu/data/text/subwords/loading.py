"""From a path, an object or a function to a tokenizer's backend and its special tokens."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from ....base import arguments, storage
from ....base.failures import shorten
from ....datafiles import access, signatures
from ....errors import CorpusError, RobustTPUError
from . import backends
from .backends import Backend

MAX_BYTES = 1 << 28
_MODEL_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_SETTINGS_FILE = "tokenizer_config.json"


class Model(NamedTuple):
    """A backend, with the start and end tokens that its source names."""

    backend: Backend
    bos: int | str | None = None
    eos: int | str | None = None

    def end_id(self, eos: int | str | None) -> int:
        if eos is None:
            eos = self.eos
        if eos is None:
            return _only("eos", None, self.backend.end_ids(), "end")
        return self._id("eos", eos)

    def start_id(self, bos: bool | int | str | None) -> int | None:
        if bos is False or bos is None:
            return None
        if bos is not True:
            return self._id("bos", bos)
        if self.bos is None:
            return _only("bos", True, self.backend.start_ids(), "start")
        return self._id("bos", self.bos)

    def _id(self, field: str, token: int | str) -> int:
        number = self.backend.id_of(token) if isinstance(token, str) else arguments.integer(field, token, minimum=0)
        if number is None or number >= (self.backend.size or 2**31):
            arguments.refuse(field, token, "not among the tokenizer's tokens", "Pass the id of one that is.")
        return number


def start_token_to_add(bos: int | None, eos: int | None) -> int | None:
    """A start token that is the end token too is not added, since one already stands between any two documents."""
    return None if bos == eos else bos


def _only(field: str, value: object, found: list[int], role: str) -> int:
    if len(found) != 1:
        how_many = "more than one token" if found else "no token"
        rule = f"the tokenizer has {how_many} that is known to {role} a text"
        arguments.refuse(field, value, rule, f"Pass the {role} token, or its id.")
    return found[0]


def load(source: Any, add_special_tokens: bool, name: str | None = None) -> Model:
    if not isinstance(source, (str, os.PathLike)):
        backend = _of_object(source, add_special_tokens, name)
        return Model(backend, getattr(source, "bos_token_id", None), getattr(source, "eos_token_id", None))
    path = storage.expand(source)
    if _is_folder(path):
        return _of_folder(path, add_special_tokens)
    return Model(_of_file(path, add_special_tokens))


def _of_object(source: Any, add_special_tokens: bool, name: str | None) -> Backend:
    source = getattr(source, "backend_tokenizer", source)  # A fast tokenizer of transformers.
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


def _is_folder(path: str) -> bool:
    fs, name = access.guarded(path, lambda: storage.filesystem(path))
    return bool(access.guarded(path, lambda: fs.isdir(name)))


def _of_folder(folder: str, add_special_tokens: bool) -> Model:
    """As transformers' `save_pretrained` leaves it."""
    fs, inner = storage.filesystem(folder)
    names = {os.path.basename(path) for path in access.guarded(folder, lambda: fs.ls(inner, detail=False))}
    found = [name for name in _MODEL_FILES if name in names]
    if not found:
        raise CorpusError(f"{folder} holds none of {', '.join(_MODEL_FILES)}. Pass the tokenizer's file.")
    backend = _of_file(storage.join(folder, found[0]), add_special_tokens)
    if _SETTINGS_FILE not in names:
        return Model(backend)
    path = storage.join(folder, _SETTINGS_FILE)
    try:
        settings = dict(json.loads(_read(path)))
    except (TypeError, ValueError) as error:
        raise CorpusError(f"{path}: not a JSON object ({error}). Copy it again, or pass {found[0]} itself.") from None
    return Model(backend, _token_text(settings.get("bos_token")), _token_text(settings.get("eos_token")))


def _token_text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _of_file(path: str, add_special_tokens: bool) -> Backend:
    content = _read(path)
    is_json = path.lower().endswith(".json")
    try:
        if is_json:
            return backends.HuggingFace(content, add_special_tokens)
        return backends.SentencePiece(content)
    except RobustTPUError:
        raise
    except Exception as error:  # `tokenizers` raises Exception itself.
        kind = "tokenizer.json" if is_json else "SentencePiece model"
        fix = "Pass a SentencePiece .model file, or a tokenizer.json whose name ends in .json."
        raise CorpusError(f"{path}: not a {kind} ({shorten(str(error), 200)}). {fix}") from error


def _read(path: str) -> bytes:
    file = access.describe(path)
    if file.size > MAX_BYTES:
        raise CorpusError(f"{file.path}: past the limit of {MAX_BYTES:,} bytes. Is it really the tokenizer?")
    with access.Source(file.path) as source:
        content = source.read()
    other = signatures.format_of(content)
    if other and other in signatures.POINTERS:
        raise CorpusError(f"{file.path}: {other.name}. {other.fix}")
    return content
