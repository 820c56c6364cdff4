import pytest

import robust_tpu

from .origin import Origin


@pytest.fixture
def origin():
    with Origin() as server:
        yield server


@pytest.fixture
def events():
    return Events()


class Events(list):
    def notes(self):
        return "\n".join(event.note for event in self if event.note)

    def finished(self, phase):
        return [event for event in self if event.phase == phase and event.finished]


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def prepare_apart(data_dir, events, monkeypatch):
    """prepare_tfds as users call it, with a build process."""
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    defaults = {"data_dir": data_dir, "on_progress": events.append, "progress": "none"}
    return lambda dataset, **options: robust_tpu.prepare_tfds(dataset, **{**defaults, **options})


@pytest.fixture
def prepare(prepare_apart, monkeypatch):
    """prepare_tfds with the build in this process, and short pauses between retries."""
    from .builders import build_here

    monkeypatch.setattr("robust_tpu.prepare.process.run_build", build_here)
    monkeypatch.setattr("robust_tpu.prepare.build.download._FIRST_PAUSE", 0.01)
    return prepare_apart
