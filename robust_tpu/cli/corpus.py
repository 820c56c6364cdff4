"""`robust-tpu corpus`: what a corpus holds, what is wrong with it, and its vocabulary."""

from __future__ import annotations

import argparse
import re

from ..base import arguments
from ..base.progress import STYLES
from ..data.text import inventory, local_corpus, opening
from ..data.text.bilm import advice, counts, words
from ..data.text.bilm.encoder import WordEncoder
from ..data.text.bilm.scanner import WordScanner
from ..data.text.bilm.vocabulary import Vocabulary
from ..data.text.catalog import Cataloguer
from ..data.text.documents import ReadOptions
from ..data.text.formats import Scanner
from ..data.text.inventory import Inventory
from ..data.text.local_corpus import LocalCorpus
from ..data.text.subwords import loading
from ..data.text.subwords.encoder import SubwordScanner
from ..datafiles.access import File
from ..errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns", nargs="+", metavar="PATTERN", help="text, JSON Lines or Parquet files, or globs, local or gs://"
    )
    vocab = parser.add_mutually_exclusive_group()
    vocab.add_argument("--vocab", metavar="FILE", help="check this vocabulary, and count the words that it lacks")
    vocab.add_argument("--write-vocab", metavar="FILE", help="write the corpus's vocabulary, in bilm's format")
    vocab.add_argument(
        "--tokenizer", metavar="FILE", help="tokenize with this SentencePiece model, tokenizer.json or folder"
    )
    parser.add_argument(
        "--bos",
        nargs="?",
        const=True,
        default=False,
        metavar="TOKEN",
        help="start each document with this token, or the model's own",
    )
    parser.add_argument("--add-special-tokens", action="store_true", help="apply a tokenizer.json's template")
    parser.add_argument(
        "--text-field", default="text", metavar="NAME", help="of JSON Lines and Parquet (default: text)"
    )
    parser.add_argument("--index-dir", metavar="DIR", help="keep the scan's results there, for the hosts to share")
    parser.add_argument(
        "--host", metavar="I/N", help="scan part I of N, from 0, straight into --index-dir, and keep nothing here"
    )
    parser.add_argument("--max-size", type=int, metavar="N", help="write at most N lines")
    parser.add_argument("--min-count", type=int, metavar="N", help="write only words that occur at least N times")
    parser.add_argument("--encoding", help="of shards with no byte-order mark (default: UTF-8)")
    parser.add_argument("--vocab-encoding", metavar="ENCODING", help="the same, for --vocab")
    parser.add_argument("--skip-bad-shards", action="store_true", help="skip shards with invalid content")
    parser.add_argument(
        "--max-bad-documents", type=int, default=0, metavar="N", help="skip up to N documents with no valid text"
    )
    parser.add_argument("--progress", choices=STYLES, default="auto", help="how to show progress (default: auto)")


def run(args: argparse.Namespace) -> int:
    for flag, value in (("--max-size", args.max_size), ("--min-count", args.min_count)):
        if value is not None and not args.write_vocab:
            arguments.refuse(flag, value, "applies only when a vocabulary is written", "Add --write-vocab FILE.")
    if args.host is None:
        _scan_all(args)
    else:
        _scan_part(args, *_parse_host(args))
    return 0


def _scan_all(args: argparse.Namespace) -> None:
    vocab = Vocabulary(args.vocab, encoding=args.vocab_encoding) if args.vocab else None
    found = opening.find(args.patterns, args.index_dir)
    scanner = _scanner(args)
    corpus = LocalCorpus(found, scanner, args.progress, local_corpus.cache_of(scanner, args.index_dir))
    if corpus.unsaved and args.index_dir:
        arguments.refuse("--index-dir", args.index_dir, corpus.unsaved[0], "Name a folder that you can write to.")
    _report(corpus.inventory, args)
    if args.index_dir:
        Cataloguer(found, scanner, args.index_dir, args.progress).make()
    if args.write_vocab:
        min_count = 1 if args.min_count is None else args.min_count
        counts.write(corpus, args.write_vocab, args.max_size, min_count, args.progress)
        vocab = Vocabulary(args.write_vocab)
    if not args.tokenizer:
        advice.warn_if_unsplit(words.of_blocks(corpus.sample()), None)
    if vocab is not None:
        _check_vocabulary(corpus, WordEncoder(vocab), args.progress)


def _parse_host(args: argparse.Namespace) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", args.host)
    if not match or int(match[1]) >= int(match[2]):
        arguments.refuse("--host", args.host, "must be I/N, with I below N", "For the first of 8 machines, pass 0/8.")
    if not args.index_dir:
        arguments.refuse("--host", args.host, "needs a folder that the machines share", "Add --index-dir.")
    if args.vocab or args.write_vocab:
        arguments.refuse("--host", args.host, "a vocabulary needs the entire corpus on one machine", "Leave it out.")
    return int(match[1]), int(match[2])


def _scan_part(args: argparse.Namespace, host: int, hosts: int) -> None:
    """The machine that ends last describes the whole corpus."""
    found = opening.find(args.patterns, args.index_dir)
    scanner = _scanner(args)
    cataloguer = Cataloguer(found, scanner, args.index_dir, args.progress)
    if hosts > 1:
        mine = sorted(found, key=lambda file: -file.size)[host::hosts]
        part = local_corpus.scan(mine, scanner, cataloguer.new_cache(), args.progress)
        _show("scanned", f"{len(mine):,} of {len(found):,} files, as host {host} of {hosts}")
        inventory.require_good_files(part.faults, len(part.faults) < len(found), args.skip_bad_shards)
        waiting = _count_unshared(cataloguer, set(found).difference(mine))
        if waiting:
            _show("waiting", f"{waiting:,} files of other hosts. Once all have ended, --host 0/1 checks the whole")
            return
    _report(cataloguer.make().inventory, args)


def _count_unshared(cataloguer: Cataloguer, some: set[File]) -> int:
    cache = cataloguer.new_cache()
    return sum(not cache.is_shared(file) for file in some)


def _report(found: Inventory, args: argparse.Namespace) -> None:
    unit, token = ("document", "ids") if args.tokenizer else ("sentence", "words")
    bad_documents = f", {len(found.bad_documents):,} bad {unit}s" if found.bad_documents else ""
    _show("shards", f"{len(found.shards):,}")
    _show(f"{unit}s", f"{found.num_sentences:,}")
    _show("tokens", f"{found.num_tokens:,} (the {token}, and one for each {unit})")
    _show("problems", f"{len(found.faults):,} bad and {len(found.empty):,} empty shards{bad_documents}")
    found.require_text(args.skip_bad_shards, args.max_bad_documents)


def _scanner(args: argparse.Namespace) -> Scanner:
    reading = ReadOptions.of(args.encoding, args.text_field, args.max_bad_documents)
    if args.tokenizer:
        model = loading.load(args.tokenizer, args.add_special_tokens)
        return SubwordScanner(model.backend, reading, _added_bos(model, args.bos))
    for flag, value in (("--add-special-tokens", args.add_special_tokens), ("--bos", args.bos)):
        if value:
            arguments.refuse(flag, value, "applies only to a tokenizer", "Add --tokenizer FILE.")
    return WordScanner(reading)


def _added_bos(model: loading.Model, token: bool | str) -> int | None:
    """The start token that a Tokenizer would add. On the command line, digits are its id."""
    wanted = int(token) if str(token).isdecimal() else token
    bos = model.start_id(wanted)
    try:
        eos = model.end_id(None)
    except ConfigError:  # The scan itself needs no end token.
        return bos
    return loading.start_token_to_add(bos, eos)


def _check_vocabulary(corpus: LocalCorpus, encoder: WordEncoder, progress: str) -> None:
    unknown = sum(encoder.count_unknown(words.of_blocks(blocks)) for blocks in corpus.texts("looking up", progress))
    total = corpus.inventory.num_tokens - corpus.inventory.num_sentences
    _show("vocabulary", f"{encoder.entries.size:,} entries")
    _show("unknown", f"{unknown / total:.2%} ({unknown:,} of {total:,} words)")
    advice.warn_if_mostly_unknown(unknown / total)
    advice.warn_if_not_by_frequency(encoder, words.of_blocks(corpus.sample()))


def _show(name: str, value: str) -> None:
    print(f"{name:<11} {value}", flush=True)
