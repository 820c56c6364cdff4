import json

from robust_tpu.model_dir import attempts
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.supervise.account import Account

from .harness import read_log
from .test_policy import attempt

FIRST = attempt(
    Outcome.STALLED, True, cause="waiting for input", to_step=1500, seconds=100.0, kept_seconds=60.0, run="one"
)
SECOND = attempt(
    Outcome.FINISHED,
    True,
    2,
    from_step=1500,
    to_step=2000,
    waited_seconds=5.0,
    seconds=95.0,
    kept_seconds=90.0,
    run="two",
)


def test_the_table_accounts_for_the_whole_wall_time():
    assert Account([FIRST, SECOND]).table().splitlines() == [
        "attempt  steps gained     time lost  cause",
        "      1         1,500        40.0 s  stalled: waiting for input",
        "      2           500        10.0 s  finished",
        "75% of 3 min 20 s went into steps that were kept.",
    ]


def test_the_table_stays_short():
    many = [attempt(Outcome.FAILED, number=number, cause="long " * 99) for number in range(1, 501)]
    lines = Account(many).table().splitlines()
    assert len(lines) == 23
    assert max(map(len, lines)) <= 121


def test_the_log_keeps_earlier_runs(tmp_path):
    attempts.append(str(tmp_path), FIRST)
    attempts.append(str(tmp_path), SECOND)
    fields = ("version", "run", "steps_gained", "lost_seconds")
    assert [[line[field] for field in fields] for line in read_log(tmp_path)] == [
        [1, "one", 1500, 40],
        [1, "two", 500, 10],
    ]


def test_a_line_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / attempts.LOG_FILE).write_text('{"version": 1, "ru')
    attempts.append(str(tmp_path), FIRST)
    cut, whole = (tmp_path / attempts.LOG_FILE).read_text().splitlines()
    assert (cut, json.loads(whole)["run"]) == ('{"version": 1, "ru', "one")
