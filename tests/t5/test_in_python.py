import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("estimator")


def test_t5_from_python():
    result = processes.python("-m", "pytest", "-q", "tests/t5/in_python.py", cwd=processes.ROOT, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_the_repairs_t5_cannot_be_imported():
    assert "register_tensor_conversion_function" in processes.python("-c", "import mesh_tensorflow").stderr
