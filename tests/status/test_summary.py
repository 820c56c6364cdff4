"""One story from a folder's logs and statuses, whatever the hosts' clocks say."""

import dataclasses
import json
import re

import pytest

from robust_tpu.model_dir import status
from robust_tpu.status import page, summary, tables
from robust_tpu.supervise.account import Account
from tests.support.bucket import Bucket

from .jobs import FINISH, HANG, Job

pytestmark = pytest.mark.stacks("estimator")


def troubled_job():
    job = Job().start().train(60).save().train(40).stay(100).end(HANG)
    return job.start(60, wait=5).train(60).save().end(FINISH)


def test_the_closing_table_the_text_the_json_and_the_page_agree(tmp_path):
    job = troubled_job()
    found = summary.summarize(job.write(tmp_path))
    assert (found["time"]["steps_kept"], found["total_seconds"]) == pytest.approx((120, 285))
    assert "42% of 4 min 45 s went into steps" in Account(job.history).table()
    assert tables.shares(found)[1] == ("steps kept", "2 min 0 s", "42%")
    assert "steps kept <span>2 min 0 s, 42%" in page.render(found)
    assert [round(attempt["lost_seconds"]) for attempt in found["attempts"]] == [150, 15]


def test_a_bucket_gives_the_same_account_as_a_disk(tmp_path, monkeypatch):
    job = troubled_job()
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update({f"m/{name}": content for name, content in job.files(hosts=3).items()})
        in_bucket = summary.summarize(bucket.url("m"))
    on_disk = summary.summarize(job.write(tmp_path, hosts=3))
    assert [in_bucket[key] for key in ("time", "attempts", "hosts")] == [
        on_disk[key] for key in ("time", "attempts", "hosts")
    ]


def test_hosts_whose_clocks_differ_get_the_same_account_and_lanes_in_line(tmp_path):
    job = troubled_job()
    found = summary.summarize(job.write(tmp_path / "skewed", hosts=3, skew=-5000))
    assert found["time"] == summary.summarize(job.write(tmp_path / "true", hosts=3))["time"]
    lanes = re.findall(r"<span>host \d</span>(.*?)</div>", page.render(found))
    assert lanes == [lanes[0]] * 3


def test_a_later_supervisor_with_a_slow_clock_still_comes_later(tmp_path):
    job = Job().start().train(60).save().train(40).end().start(60, wait=-9000, run="next").train(60).end(FINISH)
    found = summary.summarize(job.write(tmp_path))
    assert [round(found["time"][kind]) for kind in ("steps_kept", "redone_steps", "between_runs")] == [120, 40, 0]


def test_the_attempt_of_a_lost_supervisor_counts_and_an_evaluators_does_not(tmp_path):
    job = Job().start(run="lost").train(60).save().train(40)
    record = job.so_far()
    lost = status.HostStatus(run="lost", state=status.RUNNING, started_at=record.started_at, split=record.split)
    (tmp_path / status.FOLDER).mkdir()
    (tmp_path / status.FOLDER / lost.file_name).write_bytes(
        status.encode(dataclasses.replace(lost, open_attempt=record.to_record()))
    )
    job.clock += 110
    job.start(run="evaluator").train(500).end(evaluator=True).start(60, run="next").train(60).end(FINISH)
    found = summary.summarize(job.write(tmp_path))
    assert [attempt["run"] for attempt in found["attempts"]] == ["lost", "next"]
    assert [round(found["time"][kind]) for kind in ("steps_kept", "redone_steps")] == [120, 40]


def test_the_page_of_a_large_pod_is_small_and_says_what_it_leaves_out(tmp_path):
    job = Job()
    for attempt in range(100):
        job.start(10 * attempt, wait=2).train(10).save().train(3).end()
    found = summary.summarize(job.write(tmp_path, hosts=32, culprit=30))
    text = page.render(found)
    assert len(text) < 1_000_000
    assert "20 more hosts are left out" in text
    assert '<div class="lane culprit"><span>host 30 (culprit)' in text
    assert len(json.loads(json.dumps(found))["hosts"][31]["timeline"]) == 100
