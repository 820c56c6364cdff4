"""What stock TFDS builds is built, and a builder's error is shown as its own."""

import textwrap

import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from robust_tpu import PrepareError
from tests.support.processes import python

from .builders import Toy, downloading, examples, texts_in, toy
from .origin import body

pytestmark = pytest.mark.stacks("estimator", "current")

SCRIPT = """
    import multiprocessing, re, sys
    import robust_tpu
    import tensorflow_datasets as tfds

    def square(number):
        return str(number * number)

    class Squares(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {method: self._generate_examples(method) for method in ("fork", "spawn")}

        def _generate_examples(self, method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                yield from enumerate({"text": text} for text in pool.map(square, range(4)))

    class Faulty(Squares):
        def _split_generators(self, manager):
            re.compile("((((unclosed")

    if __name__ == "__main__":
        robust_tpu.prepare_tfds(Squares, data_dir=sys.argv[1], offline=True)
        robust_tpu.prepare_tfds(Faulty, data_dir=sys.argv[1], offline=True)
"""
PAGES = b"<html><body>one</body></html>"


def test_a_scripts_builder_may_use_pools_and_its_error_shows_its_line(tmp_path, data_dir):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    result = python(tmp_path / "script.py", data_dir)
    assert 'script.py", line 25, in _split_generators\n    re.compile("((((unclosed")' in result.stderr
    splits = {name: sorted(texts) for name, texts in examples(data_dir / "squares/1.0.0").items()}
    assert splits == dict.fromkeys(["fork", "spawn"], ["0", "1", "4", "9"])  # noqa: RUF024


def test_an_adhoc_builder_may_hold_a_dataset(prepare_apart, data_dir):
    builder = tfds.dataset_builders.AdhocBuilder(
        name="adhoc",
        version="1.0.0",
        features=tfds.features.FeaturesDict({"text": tfds.features.Text()}),
        split_datasets={"train": tf.data.Dataset.from_tensor_slices({"text": ["a", "b"]})},
        data_dir=str(data_dir),
    )
    assert texts_in(prepare_apart(builder)) == ["a", "b"]


def test_a_text_file_may_begin_with_markup_unless_it_is_served_as_a_page(prepare, origin):
    with pytest.raises(PrepareError, match="is a web page"):
        prepare(downloading(origin.serve("login.txt", b"", [body(PAGES, Content_Type="text/html")])))
    assert texts_in(prepare(downloading(origin.serve("pages.txt", PAGES)))) == [PAGES.decode()]


def test_a_url_may_be_repeated(prepare, origin):
    assert texts_in(prepare(downloading(*[origin.serve("a.txt", b"a" * 10**6)] * 8))) == ["a" * 10**6] * 8


def test_a_missing_package_costs_no_download(prepare, origin):
    url = origin.serve("a.txt", b"a", [body(b"a")])
    with pytest.raises(PrepareError, match="No module named 'not_installed'") as failure:
        prepare(toy(lambda manager: manager.download(url) and __import__("not_installed")))
    assert "cache" not in str(failure.value)
    assert (texts_in(prepare(downloading(url))), len(origin.requests)) == (["a"], 1)


def test_an_example_that_does_not_fit_shows_the_line_that_gave_it(prepare):
    def _generate_examples(self, items):
        yield 0, {"no_such_feature": 1}

    with pytest.raises(PrepareError, match=r'(?s)test_builders.py.*yield 0, \{"no_such_feature"'):
        prepare(toy(_generate_examples=_generate_examples))


def test_progress_names_the_split(prepare, events):
    prepare(Toy)
    assert [(event.split, event.done) for event in events.finished("generate") if event.done] == [
        ("train", 40),
        ("test", 10),
    ]
    assert "(test split)" in str(events.finished("write")[-1])


def test_a_printed_name_is_accepted(prepare):
    builder = prepare(Toy)
    assert prepare(builder.info.full_name).data_dir == builder.data_dir
