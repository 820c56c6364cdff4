"""Which files show life, which are checkpoints, and which numbers are steps."""

import os

import pytest

from robust_tpu.model_dir import listing
from tests.support.bucket import Bucket

from .folders import looked_at, newest, write


@pytest.mark.parametrize(
    ("names", "step"),
    [
        ("500", 500),
        ("step_7", 7),
        ("run-2/checkpoints/100/items/0 run-2/checkpoints/200/items/0", 200),
        ("42/checkpoint-12/pytorch_model.bin", 12),
        ("100/state.json", 100),
        ("model_10/_CHECKPOINT_METADATA", 10),
        ("ckpt-9.index", 9),
        ("epoch=3-step=600.ckpt", 600),
        ("model_100.pt model_200.pt", 200),
        ("model_1.pt model_2.pt", None),
        ("weights.03.h5", None),
        ("epoch_5.keras epoch_10.keras", None),
        ("efficientnet_b0.keras", None),
        ("resnet50.keras resnet100.keras", None),
        ("checkpoint_rank0.pt checkpoint_rank4.pt", None),
        ("model-00002-of-00004.safetensors model-00004-of-00004.safetensors", None),
        ("checkpoint_20260101-120000.pt", None),
        ("ckpt_1767225600.pt", None),
        ("temporal_cnn.keras", None),
    ],
)
def test_a_number_is_a_step_only_if_it_behaves_like_one(tmp_path, names, step):
    write(tmp_path, *names.split())
    assert [found for _, found in newest(tmp_path)] == [step]


@pytest.mark.parametrize(
    "name",
    [
        "events.out.tfevents.1.host",
        "1/events.out.tfevents.1.host",
        "robust_tpu_attempts.jsonl",
        "stall-20260101-1.json",
        "ckpt.log",
        "checkpoint_config.json",
        "2/config.json",
        "tokenizer.model",
        "samples/step_100.png",
        "checkpoint.before-20260101T000000Z",
        "model.ckpt-5_temp",
        "model.ckpt-5.data-00000-of-00001",
        "5.orbax-checkpoint-tmp-1/_CHECKPOINT_METADATA",
    ],
)
def test_logs_settings_and_unfinished_saves_are_no_checkpoints(tmp_path, name):
    write(tmp_path, name)
    assert newest(tmp_path) == []


def shows_life(folder, name, content, mode="wb"):
    path = os.path.join(folder.path, name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    before = os.stat(path).st_mtime_ns if os.path.exists(path) else 10**9
    with open(path, mode) as file:
        file.write(content)
    os.utime(path, ns=(before - 1, before - 1))  # A clock may well go back.
    folder.refresh()
    return folder.changes.pop().active is not None


@pytest.mark.parametrize("name", ["b0.keras", "tmp/x", "a/b/c/d/e/f/数据", "weights.txt", "config.json", "login.pt"])
def test_any_new_or_rewritten_file_shows_life(tmp_path, name):
    folder = looked_at(tmp_path)
    assert [shows_life(folder, name, content) for content in (b"9", b"10", b"10", b"0.5 0.25\n")] == [True] * 4


@pytest.mark.parametrize("name", ["train.log", "log.txt", "logs/stderr", "slurm-1.out", "progress", "metrics.csv"])
def test_a_text_log_that_grows_does_not(tmp_path, name):
    write(tmp_path, name, content=b"starting\n")
    assert not shows_life(looked_at(tmp_path), name, "still waiting …\n".encode(), "ab")


def test_a_binary_file_counts_even_under_a_logs_name_and_our_own_files_never_do(tmp_path):
    folder = looked_at(tmp_path)
    assert shows_life(folder, "model.out", bytes(8))
    assert not shows_life(folder, "stall-20260101-000000.000-1.json", b"{}")
    assert not shows_life(folder, "robust_tpu_attempts.jsonl", b"{}")


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "disk/step_5")
    (tmp_path / "model").mkdir()
    for name, target in {"checkpoints": "../disk", "loop": ".", "broken": "nowhere"}.items():
        (tmp_path / "model" / name).symlink_to(target)
    assert newest(tmp_path / "model") == [("checkpoints/step_5", 5)]


def test_past_the_limit_the_shallow_files_are_followed_with_a_warning(tmp_path, monkeypatch, caplog):
    for module in (listing.__name__, "robust_tpu.model_dir.folder"):
        monkeypatch.setattr(f"{module}.MAX_ENTRIES", 3)
    write(tmp_path, "step_5", *(f"data/part{number}" for number in range(9)))
    assert newest(tmp_path) == [("step_5", 5)]
    assert "only that many are watched" in caplog.text


def test_among_very_many_numbered_files_the_highest_and_the_rewritten_are_seen(tmp_path):
    write(tmp_path, *(f"step_{step}" for step in range(2000, 1000, -1)))
    folder = looked_at(tmp_path)
    assert newest(tmp_path) == [("step_2000", 2000)]
    (tmp_path / "step_2000").unlink()
    folder.refresh()
    assert folder.changes.pop() == ({}, None, [])
    os.utime(tmp_path / "step_1500", (2**32, 2**32))
    folder.refresh()
    assert [saved.step for saved in folder.changes.pop().saved.values()] == [1500]


def test_a_bucket_is_listed_with_its_subfolders_in_a_request_for_each_thousand_objects(monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update({f"m/checkpoints/{step}/commit_success.txt": b"" for step in range(1, 1501)})
        bucket.objects.update({"m/checkpoints/1600/default/d/0": b"half", "m2/step_9000": b"another run's"})
        folder = looked_at(bucket.url("m"))
        assert [saved.step for saved in folder.newest.values()] == [1500]
        assert len(bucket.requests) <= 4
        bucket.objects["m/checkpoints/1600/commit_success.txt"] = b""
        folder.refresh()
    assert [saved.step for saved in folder.changes.pop().saved.values()] == [1600]
