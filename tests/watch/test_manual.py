"""The README's code, and that of the manual's page on watchdogs."""

import pytest

from tests.records import samples
from tests.support import docs

from . import jobs


@pytest.mark.stacks("estimator", "legacy")
def test_the_readme_and_the_manuals_estimator_code(tmp_path, monkeypatch):
    import robust_tpu

    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.txt").write_text("the cat sat\n" * 20)
    samples.write(tmp_path / "records", [30])
    robust_tpu.write_vocabulary("corpus/*.txt", "vocab.txt")
    estimator = jobs.make_estimator("TPUEstimator", tmp_path / "model")
    names = {"estimator": estimator, "input_fn": lambda params: jobs.ones(), "train_steps": 5}
    docs.run_page("README.md", names)
    assert estimator.get_variable_value("global_step") == 5
    assert (names["data"].num_tokens, names["records"].num_records) == (80, 30)

    names["estimator"] = jobs.make_estimator("TPUEstimator", tmp_path / "other")
    with pytest.raises(robust_tpu.ConfigError, match="no TPU"):
        docs.run_page("docs/watch.md", names, keep=lambda block: "RequireDeviceHook" in block)
    docs.run_page("docs/watch.md", names, keep=lambda block: "guard(" in block)
    assert names["estimator"].get_variable_value("global_step") == 5


@pytest.mark.stacks("current")
def test_the_manuals_loop_and_keras_code(tmp_path):
    from .test_keras import batches, make_model

    trained = []
    model = make_model()
    names = {"batches": iter(range(3)), "train_steps": 3, "train_step": trained.append}
    names.update(save=trained.reverse, model=model, dataset=batches(3))
    docs.run_page("docs/watch.md", names, keep=lambda block: "estimator" not in block)
    assert trained == [2, 1, 0]
    assert model.optimizer.iterations >= 3
