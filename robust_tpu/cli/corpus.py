"""`robust-tpu corpus`: what a corpus holds, what is wrong with it, and its vocabulary."""

from __future__ import annotations

import argparse

from ..base import arguments
from ..base.progress import STYLES
from ..corpus import counts, files, words
from ..corpus.dataset import warn_if_mostly_unknown
from ..corpus.encoder import Encoder
from ..corpus.index import Corpus
from ..corpus.vocabulary import Vocabulary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patterns", nargs="+", metavar="PATTERN", help="text files or globs, local or gs://")
    vocab = parser.add_mutually_exclusive_group()
    vocab.add_argument("--vocab", metavar="FILE", help="check this vocabulary, and count the words that it lacks")
    vocab.add_argument("--write-vocab", metavar="FILE", help="write the corpus's vocabulary, in bilm's format")
    parser.add_argument("--max-size", type=int, metavar="N", help="write at most N lines")
    parser.add_argument("--min-count", type=int, metavar="N", help="write only words that occur at least N times")
    parser.add_argument("--encoding", help="of shards with no byte-order mark (default: UTF-8)")
    parser.add_argument("--vocab-encoding", metavar="ENCODING", help="the same, for --vocab")
    parser.add_argument("--skip-bad-shards", action="store_true", help="go on without shards whose content is at fault")
    parser.add_argument("--progress", choices=STYLES, default="auto", help="how to show progress (default: auto)")


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--max-size", args.max_size), ("--min-count", args.min_count)):
        if value is not None and not args.write_vocab:
            arguments.refuse(flag, value, "applies only when a vocabulary is written", "Add --write-vocab FILE.")
    vocab = Vocabulary(args.vocab, encoding=args.vocab_encoding) if args.vocab else None
    corpus = Corpus(files.find(args.patterns), args.encoding, args.progress)
    _show("shards", f"{len(corpus.shards):,}")
    _show("sentences", f"{corpus.num_sentences:,}")
    _show("tokens", f"{corpus.num_tokens:,} (the words, and one for each sentence)")
    _show("problems", f"{len(corpus.faults):,} bad and {len(corpus.empty):,} empty shards")
    corpus.require_text(args.skip_bad_shards)
    if args.write_vocab:
        min_count = 1 if args.min_count is None else args.min_count
        counts.write(corpus, args.write_vocab, args.max_size, min_count, args.progress)
        vocab = Vocabulary(args.write_vocab)
    if vocab is not None:
        encoder = Encoder(vocab)
        unknown = sum(encoder.count_unknown(words.split(text)) for text in corpus.texts("looking up", args.progress))
        total = corpus.num_tokens - corpus.num_sentences
        _show("vocabulary", f"{vocab.size:,} entries")
        _show("unknown", f"{unknown / total:.2%} ({unknown:,} of {total:,} words)")
        warn_if_mostly_unknown(unknown / total)
    return 0


def _show(name: str, value: str) -> None:
    print(f"{name:<11} {value}", flush=True)
