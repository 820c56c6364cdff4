from tests.pods.conftest import job, pod

__all__ = ["job", "pod"]
