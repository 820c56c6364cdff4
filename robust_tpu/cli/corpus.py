"""`robust-tpu corpus`: what a corpus holds, what is wrong with it, and its vocabulary."""

from __future__ import annotations

import argparse

from ..base import arguments
from ..base.progress import STYLES
from ..corpus.bilm import advice, counts, words
from ..corpus.bilm.encoder import WordEncoder
from ..corpus.bilm.scanner import WordScanner
from ..corpus.bilm.vocabulary import Vocabulary
from ..corpus.documents import ReadOptions
from ..corpus.formats import Scanner
from ..corpus.index import Corpus
from ..corpus.subwords.encoder import SubwordScanner
from ..corpus.subwords.tokenizer import load_backend
from ..data import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns", nargs="+", metavar="PATTERN", help="text, JSON Lines or Parquet files, or globs, local or gs://"
    )
    vocab = parser.add_mutually_exclusive_group()
    vocab.add_argument("--vocab", metavar="FILE", help="check this vocabulary, and count the words that it lacks")
    vocab.add_argument("--write-vocab", metavar="FILE", help="write the corpus's vocabulary, in bilm's format")
    vocab.add_argument("--tokenizer", metavar="FILE", help="tokenize with this SentencePiece model or tokenizer.json")
    parser.add_argument("--add-special-tokens", action="store_true", help="apply a tokenizer.json's template")
    parser.add_argument(
        "--text-field", default="text", metavar="NAME", help="of JSON Lines and Parquet (default: text)"
    )
    parser.add_argument("--index-dir", metavar="DIR", help="keep the scan's results there, for the hosts to share")
    parser.add_argument("--max-size", type=int, metavar="N", help="write at most N lines")
    parser.add_argument("--min-count", type=int, metavar="N", help="write only words that occur at least N times")
    parser.add_argument("--encoding", help="of shards with no byte-order mark (default: UTF-8)")
    parser.add_argument("--vocab-encoding", metavar="ENCODING", help="the same, for --vocab")
    parser.add_argument("--skip-bad-shards", action="store_true", help="skip shards with invalid content")
    parser.add_argument("--progress", choices=STYLES, default="auto", help="how to show progress (default: auto)")


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--max-size", args.max_size), ("--min-count", args.min_count)):
        if value is not None and not args.write_vocab:
            arguments.refuse(flag, value, "applies only when a vocabulary is written", "Add --write-vocab FILE.")
    vocab = Vocabulary(args.vocab, encoding=args.vocab_encoding) if args.vocab else None
    corpus = Corpus(files.find(args.patterns), _scanner(args), args.progress, args.index_dir)
    if corpus.unsaved and args.index_dir:
        arguments.refuse("--index-dir", args.index_dir, corpus.unsaved[0], "Name a folder that you can write to.")
    unit, token = ("document", "ids") if args.tokenizer else ("sentence", "words")
    _show("shards", f"{len(corpus.shards):,}")
    _show(f"{unit}s", f"{corpus.num_sentences:,}")
    _show("tokens", f"{corpus.num_tokens:,} (the {token}, and one for each {unit})")
    _show("problems", f"{len(corpus.faults):,} bad and {len(corpus.empty):,} empty shards")
    corpus.require_text(args.skip_bad_shards)
    if args.write_vocab:
        min_count = 1 if args.min_count is None else args.min_count
        counts.write(corpus, args.write_vocab, args.max_size, min_count, args.progress)
        vocab = Vocabulary(args.write_vocab)
    if not args.tokenizer:
        advice.warn_if_unsplit(words.of_blocks(corpus.sample()), None)
    if vocab is not None:
        _check_vocabulary(corpus, WordEncoder(vocab), args.progress)
    return 0


def _scanner(args: argparse.Namespace) -> Scanner:
    reading = ReadOptions.of(args.encoding, args.text_field)
    if args.tokenizer:
        return SubwordScanner(load_backend(args.tokenizer, args.add_special_tokens), reading)
    if args.add_special_tokens:
        arguments.refuse("--add-special-tokens", True, "applies only to a tokenizer", "Add --tokenizer FILE.")
    return WordScanner(reading)


def _check_vocabulary(corpus: Corpus, encoder: WordEncoder, progress: str) -> None:
    unknown = sum(encoder.count_unknown(words.of_blocks(blocks)) for blocks in corpus.texts("looking up", progress))
    total = corpus.num_tokens - corpus.num_sentences
    _show("vocabulary", f"{encoder.entries.size:,} entries")
    _show("unknown", f"{unknown / total:.2%} ({unknown:,} of {total:,} words)")
    advice.warn_if_mostly_unknown(unknown / total)
    advice.warn_if_not_by_frequency(encoder, words.of_blocks(corpus.sample()))


def _show(name: str, value: str) -> None:
    print(f"{name:<11} {value}", flush=True)
