"""The loop, end to end, on scripts without TensorFlow."""

import re
import shlex
import signal
import sys

import pytest

from robust_tpu.model_dir.attempts import LOG_FILE
from tests.support import processes
from tests.support.bucket import Bucket

from .harness import read_log, run_command

pytestmark = pytest.mark.stacks("estimator", "legacy")  # The supervisor is alike on the newer Pythons.
CONFIG_ERROR = "robust_tpu.Watchdog(step_timeout=-1)"


def shell(script, command):
    """A shell command in which "$@" is `command`."""
    return ["sh", "-c", script, "sh", *command]


def test_a_crash_loop_stops_by_itself_with_the_last_code(job):
    result = job.run(job.python("save(0); sys.exit(10 + attempt)"))
    assert result.returncode == 13
    assert job.logged("exit_code") == [11, 12, 13]
    assert "Giving up: 3 attempts in a row failed without a new checkpoint" in result.stderr
    assert result.stderr.endswith("went into steps that were kept.\n")


def test_a_new_checkpoint_resets_the_count_and_preemptions_do_not_count(job):
    script = """
        if attempt == 3:
            save(40)
        if attempt == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        if attempt < 7:
            raise ConnectionError("x")
        save(100)
    """
    result = job.run(job.python(script))
    assert result.returncode == 0
    assert job.logged("outcome") == [*["failed"] * 4, "preempted", "failed", "finished"]
    assert job.logged("steps_gained") == [None, None, 40, 0, 0, 0, 60]
    assert job.logged("cause")[3:5] == ["ConnectionError: x", "killed by SIGTERM"]


def test_max_restarts_caps_a_run_that_advances(job):
    result = job.run(job.python("save(attempt); os.kill(os.getpid(), signal.SIGKILL)"), "--max-restarts", 1)
    assert result.returncode == 128 + signal.SIGKILL
    assert job.logged("advanced") == [True, True]


def test_it_waits_before_a_restart(job):
    job.run(["false"], "--max-restarts", 1, "--backoff", 0.5)
    assert job.logged("waited_seconds")[1] >= 0.5


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (CONFIG_ERROR, 78),
        ("robust_tpu.Vocabulary(here / 'no such file')", 65),
        ("raise RuntimeError('wrapped') from robust_tpu.CorpusError('bad')", 65),
        (f"sys.excepthook = lambda *error: None; {CONFIG_ERROR}", 78),
        (f"import threading; threading.Thread(target=hang).start(); {CONFIG_ERROR}", 78),
        ("sys.exit(78)", 78),
    ],
    ids=["config", "corpus", "wrapped", "own excepthook", "stuck thread", "exit code"],
)
def test_bad_configuration_and_bad_data_are_never_retried(job, script, code):
    result = job.run(job.python(f"save(5); {script}"), "--grace", 1)
    assert (result.returncode, job.logged("exit_code")) == (code, [code])


def test_an_error_that_the_script_catches_is_its_own_affair(job):
    assert job.run(job.python(f"try: {CONFIG_ERROR}\nexcept ValueError: pass")).returncode == 0


def test_a_pipeline_does_not_hide_the_error(job):
    assert job.run(shell('"$@" | cat', job.python(CONFIG_ERROR))).returncode == 78


@pytest.mark.parametrize("script", ['"$@" || "$@"', '"$@" || sleep 4'])
def test_a_shell_may_go_on_after_the_error(job, script):
    result = job.run(shell(script, job.python(f"attempt == 1 and {CONFIG_ERROR}")), "--grace", 1)
    assert "ConfigError" in result.stderr
    assert result.returncode == 0


def test_the_users_command_runs_before_each_restart_and_may_fail(job):
    report = shlex.quote('echo "after $ROBUST_TPU_ATTEMPT $ROBUST_TPU_OUTCOME"; exit 4')
    result = job.run(job.python("print('attempt'); sys.exit(attempt < 3)"), "--before-restart", f"sh -c {report}")
    assert result.stdout.splitlines() == ["attempt", "after 1 failed", "attempt", "after 2 failed", "attempt"]
    assert "--before-restart failed with exit code 4" in result.stderr
    assert result.returncode == 0


def test_the_users_command_has_a_deadline(job):
    result = job.run(job.python("sys.exit(attempt < 2)"), "--before-restart", "sleep 3600", "--recovery-timeout", 0.2)
    assert "Ending --before-restart" in result.stderr
    assert result.returncode == 0


def test_a_log_that_cannot_be_written_does_not_stop_the_training(job):
    (job.model_dir / LOG_FILE).mkdir(parents=True)
    result = job.run(job.python("sys.exit(attempt < 2)"))
    assert "Could not write the log of attempts" in result.stderr
    assert result.returncode == 0


def test_checkpoints_are_followed_in_a_bucket_without_tensorflow(job, monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        words = run_command(bucket.url("m"), "--checkpoint-timeout", 2, "--max-restarts", 0)
        with processes.started(
            words[0],
            "-X",
            "importtime",
            *words[1:],
            *job.python("mark('up'); hang()"),
            stderr=(job.folder / "err").open("w"),
        ) as run:
            job.wait_for("up")
            bucket.objects["m/checkpoint"] = b'model_checkpoint_path: "model.ckpt-70"\n'
            assert run.wait(60) == 75
        assert b'"to_step": 70' in bucket.objects[f"m/{LOG_FILE}"]
    imported = {line.rpartition("|")[2].strip() for line in (job.folder / "err").read_text().splitlines()}
    assert "gcsfs.core" in imported
    assert "tensorflow" not in imported


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "command='': is missing"),
        (["--", "no-such-program"], "no such program"),
        (["--", __file__], "is not executable"),
        (["--step-timeout", "0", "--", "true"], "--step-timeout=0.0"),
        (["--startup-timeout", "nan", "--", "true"], "--startup-timeout=nan"),
        (["--model-dir", "gs:/bucket/model", "--", "true"], "Use 'gs://bucket/model'"),
        (["--model-dir", "GS://bucket/model", "--", "true"], "Use 'gs://bucket/model'"),
        (["--grace", "0m", "--", "true"], "--grace=0.0"),
        (["--backoff", "inf", "--", "true"], "--backoff=inf"),
        (["--until-step", "0", "--", "true"], "--until-step=0"),
        (["--max-restarts", "-1", "--", "true"], "--max-restarts=-1"),
        (["--before-restart", "true && true", "--", "true"], "is not run by a shell"),
        (["--before-restart", "echo 'a", "--", "true"], "no closing quotation"),
        (["--ignore", "local-paths", "--", "true"], "The nearest is 'local-path'"),
        (["--tpu-type", "tpu7x-8", "--", "true"], "does not run TensorFlow"),
        (["--recreate-tpu", "--", "true"], "Name it with --cloud-tpu"),
        (["--cloud-tpu", "my-tpu", "--", "true"], "not the full name of a TPU"),
        (["--model-dir", sys.executable, "--", "true"], "cannot be read"),
    ],
)
@pytest.mark.stacks("estimator")
def test_bad_flags_are_refused_before_anything_runs(job, words, message):
    result = processes.cli("run", "--model-dir", job.model_dir, *words)
    assert result.returncode == 78
    assert message in result.stderr
    assert not job.model_dir.exists()


PAGES = ("reference/run.md", "reference/formats.md")


def test_the_manual_covers_every_flag_and_every_field_of_the_log(job):
    manual = "".join((processes.ROOT / "docs" / page).read_text("utf-8") for page in PAGES)
    flags = set(re.findall(r"--[a-z-]+", processes.cli("run", "--help").stdout)) - {"--help"}
    job.run(["true"])
    assert "--step-timeout" in flags
    assert [name for name in [*flags, *read_log(job.model_dir)[0]] if f"`{name}" not in manual] == []


@pytest.mark.parametrize(
    ("script", "flags", "code"),
    [("sys.exit(65)", [], 42), ("sys.exit(3)", [], 42), ("", ["--grace", 0], 42), ("", [], 0)],
)
def test_the_give_up_code_is_that_of_any_final_failure(job, script, flags, code):
    assert job.run(job.python(script), "--give-up-code", 42, *flags).returncode == code


@pytest.mark.parametrize("code", [0, 256])
def test_a_give_up_code_must_be_a_failure(job, code):
    result = job.run(["true"], "--give-up-code", code)
    assert (result.returncode, "--give-up-code" in result.stderr) == (78, True)
