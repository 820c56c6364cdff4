"""Small tokenizers, trained by their real libraries."""

import functools
import io
import json
import multiprocessing

import sentencepiece
import tokenizers

from .samples import write

DOCUMENTS = [
    f"Document {number} says: " + " ".join(["the café", "is", "открыто", "सुबह", "🙂", "a\tb"][: 1 + number % 6] * 3)
    for number in range(300)
]


@functools.lru_cache(maxsize=None)
def sentencepiece_model():
    """SentencePiece's trainer crashes a process that has imported TensorFlow 1.15, so it gets one of its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_train_sentencepiece)


def _train_sentencepiece():
    model = io.BytesIO()
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(DOCUMENTS), model_writer=model, **options)
    return model.getvalue()


def tokenizer_json(**changes):
    """A WordPiece model with BERT's template."""
    letters = sorted(set("".join(DOCUMENTS)) - {" ", "\t"})
    pieces = ["[UNK]", "[CLS]", "[SEP]", "Document", "the", *letters, *(f"##{letter}" for letter in letters)]
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": pieces[n], "special": True, **flags} for n in range(3)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {"type": "WordPiece", "vocab": {piece: n for n, piece in enumerate(pieces)}, **model},
    }
    return json.dumps({**description, **changes})


def hugging_face(description):
    tokenizer = tokenizers.Tokenizer.from_str(description)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def saved(kind, folder):
    """The model's path, the library's object, and the library's own function from a text to its ids."""
    if kind == "sentencepiece":
        processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
        return write(folder / "sp.model", sentencepiece_model()), processor, processor.encode
    tokenizer = hugging_face(tokenizer_json())
    path = write(folder / "tokenizer.json", tokenizer_json())
    return path, tokenizer, lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def json_lines(documents, field="text"):
    return "".join(json.dumps({"id": number, field: text}) + "\n" for number, text in enumerate(documents))
