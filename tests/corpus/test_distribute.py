"""Two real worker processes."""

import contextlib
import json
import sys

import numpy as np
import pytest

from robust_tpu import Vocabulary
from tests.records import samples
from tests.support import loopback
from tests.support.processes import started

from . import distributed_worker as worker

pytestmark = pytest.mark.stacks("current")


def test_two_workers_together_see_the_global_batches_and_end_together(numbered, tmp_path):
    numbered.vocab = Vocabulary(tmp_path / "vocab.txt")
    data = numbered.dataset()
    data.export_tfrecords(tmp_path / "records", worker.ROWS, worker.STEPS)
    record_pattern = samples.write(tmp_path / "shards of records", [70, 33, 100])
    cluster = {"worker": [f"127.0.0.1:{loopback.free_port()}" for _ in range(2)]}
    command = (sys.executable, "-m", worker.__name__, numbered.pattern, tmp_path / "vocab.txt", tmp_path / "records")
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            log = stack.enter_context(open(tmp_path / f"{index}.log", "w"))
            options = {"env": dict(loopback.server_env(), TF_CONFIG=config), "stdout": log, "stderr": log}
            processes.append(
                stack.enter_context(started(*command, record_pattern, tmp_path / f"{index}.npz", **options))
            )
        for index, process in enumerate(processes):
            assert process.wait(200) == 0, (tmp_path / f"{index}.log").read_text()

    batches = data.iter_batches(worker.ROWS, worker.STEPS, start_step=worker.START_STEP)
    expected = [batch["next_token_id"].tolist() for batch in batches]
    by_way = {
        **dict.fromkeys(["per worker", "whole", "exported"], expected),
        **dict.fromkeys(
            ["records per worker", "records whole"],
            samples.ids(samples.dataset(record_pattern), worker.ROWS)[3:].tolist(),
        ),
    }
    for index in range(2):
        with np.load(tmp_path / f"{index}.npz") as seen:
            assert {way: seen[way].tolist() for way in seen} == by_way
