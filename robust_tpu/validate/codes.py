"""The codes that `ignore` can silence. Users' scripts name them, so none is ever renamed. See docs/codes.md."""

CODES = frozenset(
    {
        # Any check
        "not-checked",
        "unknown-tpu-type",
        "unsupported-tpu-type",
        # Device names and jobs
        "bad-device-spec",
        "bad-job-name",
        "unknown-job",
        "ambiguous-job",
        # Reaching the TPU
        "bad-master",
        "bad-tpu-name",
        "no-tpu",
        "tpu-unused",
        "cluster-size",
        "version-skew",
        # Replicas and batches
        "wrong-num-shards",
        "one-core",
        "cores-per-replica",
        "partition-dims",
        "input-mode",
        "multi-host-mode",
        "missing-batch-size",
        "indivisible-batch",
        # Storage
        "local-path",
        "bad-storage-path",
        # The training loop
        "bad-setting",
        "bad-steps",
        "checkpoint-interval",
        "no-checkpoints",
        "missing-params",
        # Meshes
        "bad-mesh",
        "bad-topology",
        "bad-layout",
        "mesh-size",
        "model-parallelism",
        "indivisible-dimension",
        "layout-conflict",
        "unused-layout",
        # Input pipelines
        "dynamic-shape",
        "infeed-type",
        "fixed-batch-size",
        "bad-input-structure",
        "parse-mismatch",
        "no-files",
        "empty-file",
        "corrupt-record",
        "no-data",
        "too-few-batches",
        "input-stalled",
        "input-failed",
        "finite-input",
        "python-op",
        "wrong-batch-size",
        "unequal-hosts",
        "duplicate-input",
        "shuffle-before-shard",
        "missing-shard",
        "duplicate-shard",
        # Training steps
        "unsupported-op",
        "unsupported-dtype",
        "host-op",
        "out-of-memory",
        "step-failed",
    }
)
