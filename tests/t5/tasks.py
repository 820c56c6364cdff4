"""The example's task, and others that go wrong or cannot be inspected."""

import sys
import time

import seqio
import tensorflow as tf

from tests.support.processes import ROOT

sys.path.append(str(ROOT / "examples"))  # TFDS 4.9.3 takes no builder from a namespace package.
from tiny_t5_task import FEATURES, ReversedWords


class SlowWords(ReversedWords):
    def _generate_examples(self):
        for example in super()._generate_examples():
            time.sleep(1)
            yield example


def add(name, source, *preprocessors):
    preprocessors = [*preprocessors, seqio.preprocessors.tokenize_and_append_eos]
    seqio.TaskRegistry.add(name, source, FEATURES, preprocessors=preprocessors, shuffle_buffer_size=1)


def stop_after_ten_batches(dataset):
    def wait(number):
        time.sleep(3600 if number >= 80 else 0)
        return True

    numbered = dataset.repeat().enumerate().filter(lambda n, _: tf.reshape(tf.numpy_function(wait, [n], tf.bool), []))
    return numbered.map(lambda _, example: example)


def words(name="reversed_words", version="1.0.0"):
    return seqio.TfdsDataSource(f"{name}:{version}", splits=["train"])


add("input_stops", words(), stop_after_ten_batches)
add("slow_to_prepare", words("slow_words", "0.1.0"))  # Like T5's own tasks, it pins a version that is gone.
add("lacks_a_split", seqio.TextLineDataSource({"train": __file__, "test": "/no/such/test-*.tsv"}))
seqio.TaskRegistry.add(
    "lacks_a_vocabulary",
    seqio.TextLineDataSource({"train": __file__}),
    {"targets": seqio.Feature(seqio.SentencePieceVocabulary("/no/such/spm.model"))},
)
add("from_a_function", seqio.FunctionDataSource(lambda split, shuffle_files: None, ["train"]))
add(
    "split_by_dataset",
    seqio.TfdsDataSource(
        splits={
            "train": seqio.TfdsSplit("reversed_words:1.0.0", "train"),
            "test": seqio.TfdsSplit("slow_words:1.0.0", "train", "/elsewhere"),
        }
    ),
)
seqio.MixtureRegistry.add("inner", ["reverse_words", "from_a_function"], default_rate=1)
seqio.MixtureRegistry.add("outer", ["inner", "input_stops"], default_rate=1)
