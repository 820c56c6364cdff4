import argparse
import errno
import gzip
import socket
import urllib.error
import zipfile

import pytest
import requests

from robust_tpu import ConfigError, CorpusError
from robust_tpu.base.failures import LINE_LIMIT, summary_line, transient
from robust_tpu.child.uncaught import classify, describe
from robust_tpu.cli.durations import duration


def caused(error, cause):
    error.__cause__ = cause
    return error


def raised_by(function, *args):
    with pytest.raises(Exception) as raised:
        function(*args)
    return raised.value


def http_error(status):
    return urllib.error.HTTPError("", status, "", None, None)


KINDS = {
    "transient": [
        ConnectionResetError(),
        socket.timeout(),
        OSError(errno.ESTALE, "Stale file handle"),
        requests.ConnectionError(),
        http_error(503),
        RuntimeError("UNAVAILABLE: the peer is gone"),
        caused(zipfile.BadZipFile(), TimeoutError()),
        transient(CorpusError("cannot be read")),
        RuntimeError("Unable to initialize backend 'tpu': UNKNOWN: open(/dev/vfio/0): Device or resource busy"),
    ],
    "bad data": [
        zipfile.BadZipFile(),
        raised_by(gzip.decompress, gzip.compress(b"text")[:-3]),
        ValueError("DATA_LOSS: Error reading local file"),
        caused(RuntimeError(), CorpusError("line 3")),
    ],
    "bad config": [ConfigError([])],
    "unclassified": [KeyError("timeout"), FileNotFoundError(), http_error(404), OSError(errno.EACCES, "denied")],
}


@pytest.mark.parametrize(("kind", "error"), [(kind, error) for kind in KINDS for error in KINDS[kind]], ids=repr)
def test_the_kind_of_an_error(kind, error):
    assert classify(error).kind == kind
    assert (classify(error).exit_code == 65) == (kind == "bad data")


@pytest.mark.stacks("estimator", "current")
def test_data_loss_from_jaxs_runtime_is_a_lost_slice():
    from jax.errors import JaxRuntimeError

    failure = describe(JaxRuntimeError("DATA_LOSS: the worker is gone"))
    assert (failure.kind, failure.exit_code, failure.lost_peer) == ("transient", None, True)


def test_a_long_message_keeps_its_end_and_cannot_control_the_terminal():
    line = summary_line(ValueError("\x1b[2Jcannot use\n" + "/a/long/path " * 99 + "\nthe real reason"))
    assert line.startswith("ValueError: [2Jcannot use /a/long")
    assert line.endswith("the real reason")
    assert len(line) <= LINE_LIMIT


@pytest.mark.parametrize("text", ["", "m", "10x", "10 minutes", "1h30", "-5m"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a duration"):
        duration(text)
