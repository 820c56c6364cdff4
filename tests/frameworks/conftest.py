import pytest

from tests.supervise.harness import Job

from .virtual import Script


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def script(monkeypatch):
    script = Script(monkeypatch)
    yield script
    script.close()
