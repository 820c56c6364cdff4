"""`robust-tpu check --records`: the scan of ShardedRecordDataset, and a look at the first record."""

from __future__ import annotations

import argparse
from typing import Any, Iterator

from ..base import arguments
from ..base.failures import is_transient, printable
from ..data.records import examples, shards
from ..datafiles import tfrecord
from ..errors import CorpusError, Problem


def scan(args: argparse.Namespace) -> tuple[list[Problem], dict[str, Any]]:
    """The problems, and the object "records" of the JSON."""
    try:
        found = shards.find([pattern for given in args.records for pattern in given], args.index_dir)
    except CorpusError as error:
        if is_transient(error):
            raise
        rule, _, fix = str(error).partition(". ")
        return [Problem("no-files", "records", args.records[0][0], rule, fix)], {}
    scanned = shards.scan(found, args.index_dir, args.progress)
    if scanned.unsaved and args.index_dir:
        arguments.refuse("--index-dir", args.index_dir, scanned.unsaved[0], "Name a folder that you can write to.")
    summary: dict[str, Any] = {
        "files": len(scanned.shards),
        "bad_files": len(scanned.faults),
        "records": sum(shard.records for shard in scanned.shards),
        "compression": sorted({shard.compression or "none" for shard in scanned.shards}),
    }
    for shard in scanned.shards[:1]:
        record = next(tfrecord.read(shard.path, shard.compression))
        features = [feature._asdict() for feature in examples.features(record) or ()]
        summary["first_record"] = {"file": shard.path, "bytes": len(record), "features": features}
    return [*(fault.problem for fault in scanned.faults), *scanned.doubts], summary


def lines(summary: dict[str, Any]) -> Iterator[str]:
    if "first_record" not in summary:
        return
    first = summary["first_record"]
    compression = ", ".join(summary["compression"])
    yield f"{summary['records']:,} records in {summary['files']:,} files; compression: {compression}"
    yield printable(f"The first record of {first['file']} has {first['bytes']:,} bytes:")
    width = max((len(printable(feature["name"])) for feature in first["features"]), default=0)
    for feature in first["features"]:
        size = "" if feature["size"] is None else f", {feature['size']:,} bytes"
        yield f"  {printable(feature['name']):<{width}}  {feature['type']:<5}  length {feature['length']:,}{size}"
    if not first["features"]:
        yield "  It is not a tf.train.Example, or has no features."
