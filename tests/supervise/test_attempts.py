import json

from robust_tpu.model_dir import attempts as ledger
from robust_tpu.model_dir.repair import Saved
from robust_tpu.supervise import policy
from robust_tpu.supervise.timeline import Timeline

from .harness import read_log
from .test_policy import attempt

FIRST = attempt(policy.STALLED, True, cause="waiting for input", to_step=1500, seconds=100.0, kept_seconds=60.0)
SECOND = attempt(
    policy.FINISHED, True, 2, from_step=1500, to_step=2000, waited_seconds=5.0, seconds=95.0, kept_seconds=90.0
)


def test_the_table_accounts_for_the_whole_wall_time():
    assert ledger.table([FIRST, SECOND], 200).splitlines() == [
        "attempt  steps gained     time lost  cause",
        "      1         1,500        40.0 s  stalled: waiting for input",
        "      2           500        10.0 s  finished",
        "75% of 3 min 20 s went into steps that were kept.",
    ]


def test_the_table_stays_short():
    attempts = [attempt(policy.FAILED, number=number, cause="long " * 99) for number in range(1, 501)]
    lines = ledger.table(attempts, 500).splitlines()
    assert len(lines) == 23
    assert max(map(len, lines)) <= 121


def test_the_log_keeps_earlier_runs(tmp_path):
    ledger.append(str(tmp_path), "one", FIRST)
    ledger.append(str(tmp_path), "two", SECOND)
    fields = ("version", "run", "steps_gained", "lost_seconds")
    assert [[line[field] for field in fields] for line in read_log(tmp_path)] == [
        [1, "one", 1500, 40],
        [1, "two", 500, 10],
    ]


def test_a_line_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / ledger.LOG_FILE).write_text('{"version": 1, "ru')
    ledger.append(str(tmp_path), "one", FIRST)
    cut, whole = (tmp_path / ledger.LOG_FILE).read_text().splitlines()
    assert (cut, json.loads(whole)["run"]) == ('{"version": 1, "ru', "one")


def test_neither_startup_nor_the_steps_after_the_last_checkpoint_are_kept():
    start, saved, cut = (Saved(f"ckpt-{step}", step) for step in (100, 130, 160))
    timeline = Timeline(start)
    timeline.hear_step(100, 5)  # Restored.
    for step in range(101, 171):
        timeline.hear_step(step, step - 81)
    timeline.see_checkpoint(saved, 50)
    timeline.see_checkpoint(cut, 80)
    assert [timeline.kept_seconds(kept, 300) for kept in (start, saved, cut)] == [0, 30, 60]


def test_without_heartbeats_the_time_until_the_last_checkpoint_is_kept():
    timeline = Timeline(None)
    timeline.see_checkpoint(Saved("ckpt-5", 5), 40)
    assert timeline.kept_seconds(Saved("ckpt-5", 5), 300) == 40
