"""A split that was finished before a failure is kept, unless anything that it was made from has changed."""

import importlib

import pytest

from robust_tpu import PrepareError

from .builders import Toy, examples, leftovers

pytestmark = pytest.mark.stacks("estimator", "current")


class Lines(Toy, skip_registration=True):
    """Each split has the lines of a file in the manual folder."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = "Write a file for each split."
    suffix = ""

    def _split_generators(self, manager):
        return {split: self._generate_examples(manager.manual_dir / split) for split in ("train", "test")}

    def _generate_examples(self, file):
        for number, line in enumerate(file.read_text().split()):
            yield number, {"text": line + self.suffix}


class Numbered(Lines, skip_registration=True):
    """Later splits depend on what the earlier ones have seen."""

    def _generate_examples(self, file):
        for number, _ in super()._generate_examples(file):
            self.seen = getattr(self, "seen", 0) + 1
            yield number, {"text": str(self.seen)}


@pytest.fixture
def fail_then_finish(prepare, tmp_path, data_dir, events):
    def run(builder, meanwhile=lambda: None):
        (tmp_path / "train").write_text("a")
        with pytest.raises(PrepareError, match="FileNotFoundError"):
            prepare(builder, manual_dir=tmp_path)
        (tmp_path / "test").write_text("b")
        meanwhile()
        built = prepare(builder, manual_dir=tmp_path, verify="records")
        assert not leftovers(data_dir)
        return examples(built.data_dir), "keeping the split 'train'" in events.notes()

    return run


def test_a_finished_split_is_kept(fail_then_finish):
    importlib.import_module("cryptography.x509")  # As gcsfs does. It puts an object that is no module in sys.modules.
    assert fail_then_finish(Lines) == ({"train": ["a"], "test": ["b"]}, True)


def test_not_if_its_file_has_changed(fail_then_finish, tmp_path):
    outcome = fail_then_finish(Lines, lambda: (tmp_path / "train").write_text("c"))
    assert outcome == ({"train": ["c"], "test": ["b"]}, False)


def test_not_if_the_builder_has_changed(fail_then_finish, monkeypatch):
    outcome = fail_then_finish(Lines, lambda: monkeypatch.setattr(Lines, "suffix", "!"))
    assert outcome == ({"train": ["a!"], "test": ["b!"]}, False)


def test_not_if_a_later_split_depends_on_it(fail_then_finish):
    assert fail_then_finish(Numbered) == ({"train": ["1"], "test": ["2"]}, False)
