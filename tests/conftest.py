"""Chooses the tests of one stack, and keeps them on loopback."""

import gc
import os
import re
import signal
import sys

import hypothesis
import pytest

from tests.support import loopback

STACKS = {(3, 11): "estimator", (3, 7): "legacy", (3, 13): "current"}
collect_ignore = ["trainers", "slurm", "page"]  # Unless they are named, as by `make test-trainers`.

loopback.confine()
# `nohup` and a shell's `&` ignore these two signals, and the tests that send them would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    default = STACKS.get(sys.version_info[:2], "current")
    parser.addoption("--stack", choices=sorted(STACKS.values()), default=default, help="the stack that is installed")
    parser.addoption("--long", action="store_true", help="run the tests that are marked long, and no others")


def pytest_ignore_collect(collection_path, config):
    """Do not even import a file whose `pytestmark` names only other stacks."""
    if collection_path.suffix == ".py":
        mark = re.search(r"^pytestmark = .*stacks\((.*?)\)", collection_path.read_text("utf-8"), re.MULTILINE)
        if mark and config.getoption("stack") not in mark[1]:
            return True
    return None


def pytest_collection_modifyitems(config, items):
    """Tests of other stacks are left out, never skipped: a missing package fails."""
    nowhere = [item.nodeid for item in items if not _stacks_of(item)]
    if nowhere:
        raise pytest.UsageError(f"The marks of these tests leave no stack to run them on: {nowhere}")
    others = {item for item in items if config.getoption("stack") not in _stacks_of(item)}
    others.update(item for item in items if bool(item.get_closest_marker("long")) != config.getoption("long"))
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def _stacks_of(item):
    return set(STACKS.values()).intersection(*(mark.args for mark in item.iter_markers("stacks")))


@pytest.fixture(scope="session")
def stack(request):
    return request.config.getoption("stack")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def short_collections(request):
    """Collecting all that earlier tests imported and built can take longer than a watchdog's deadline or its probes."""
    if request.path.parent.name in ("watch", "frameworks", "pods"):
        gc.freeze()
    yield
    gc.unfreeze()
