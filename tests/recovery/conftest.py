import pytest

from tests.pods.harness import Pod
from tests.supervise.harness import Job


@pytest.fixture
def pod(tmp_path):
    with Pod(tmp_path) as pod:
        yield pod


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
