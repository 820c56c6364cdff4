"""Every text of another library's errors that must be matched, because the error's type does not tell its kind."""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


TRANSIENT = _any_of(
    r"^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):",  # JAX and TensorStore: one class, with the status first.
    r"Device or resource busy",  # EBUSY, as libtpu passes it on while an ended process still holds the device.
    r"TPU is already in use|libtpu\.so (is )?already in use|libtpu multi-process lockfile",  # libtpu's lock file.
)

# From TensorStore, this status is a corrupt file. From JAX's runtime, it is a lost slice: see pathwaysutils's
# is_error_due_to_slice_down.
DATA_LOSS = _any_of(r"^DATA_LOSS:")
HALTED_SLICE = _any_of(r"program continuator has halted")  # libtpu, on the other hosts of a slice that one has left.
LOST_PEER = _any_of(
    r"(?i:gloo|nccl|collective)",  # The collectives of JAX and TensorFlow.
    r"(?i:coordination|barrier|heartbeat|another task)",  # XLA's coordination service.
    r"(?i:(closed|reset) by peer|socket closed)",  # gRPC.
    r"/job:",  # TensorFlow names the task that it cannot reach.
)

# CheckNumerics, which TPUEstimator applies to each gradient.
NAN_TENSOR = _any_of(r"Tensor had (Inf and )?NaN values")

FULL_DISK = _any_of(r"No space left on device", r"Disk quota exceeded")  # As TensorFlow and TensorStore pass them on.
DEVICE_MEMORY = _any_of(
    r"RESOURCE_EXHAUSTED: .*(?i:memory|allocat|hbm)",  # JAX.
    r"OOM when allocating",  # TensorFlow.
    r"(?i:ran out of memory in memory space|(CUDA|XLA) out of memory)",  # The TPU compiler, and PyTorch.
)
TRUNCATED_FILE = _any_of(r"^Compressed file ended before")  # The EOFError of gzip, bz2 and lzma.

# TensorFlow's parsers and decoders all raise InvalidArgumentError.
UNPARSED_EXAMPLE = _any_of(r"parse serialized Example", r"parse example input", r"is required but could not be found")
UNPARSED_DATA = _any_of(
    UNPARSED_EXAMPLE.pattern,  # parse_example.
    r"Invalid (JPEG|PNG)|jpeg::Uncompress failed|Unknown image file format",  # decode_image.
    r"Expect \d+ fields but have",  # decode_csv.
    r"could not correctly convert string",  # strings.to_number.
    r"\bCorpusError: ",  # TensorFlow passes on only the text of an error in a dataset's generator.
)

# The rest come while a step is traced or lowered without a TPU.
DATA_DEPENDENT_SHAPE = _any_of(r"must be a compile-time constant")  # TensorFlow's XlaOpKernelContext.
UNLOWERED_PRIMITIVE = _any_of(r"rule for primitive '(\w+)' not found for platform")  # JAX's mlir.py.
NEEDS_DEVICES = _any_of(
    r"unbound axis name",  # JAX, for the body of a pmap or a shard_map.
    r"Unsupported TPU device kind",  # Pallas's get_tpu_info.
    r"platform for the specified backend",  # JAX, for a lowering rule that calls the TPU's runtime.
    r"`merge_call` called while defining a new graph",  # TensorFlow, for a step that calls a strategy's `run`.
    r"cannot be nested",  # TensorFlow's tpu.replicate, for a step that calls TPUStrategy's `run`.
)
