"""A seqio task on a TFDS dataset that needs no download: reverse a word. examples/tiny_t5.gin trains on it."""

import keyword

import seqio
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True  # Keeps this example off the network: TFDS would ask its public bucket.

FEATURES = {name: seqio.Feature(seqio.ByteVocabulary()) for name in ("inputs", "targets")}


class ReversedWords(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({name: tfds.features.Text() for name in FEATURES})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for word in keyword.kwlist:
            yield word, {"inputs": word, "targets": word[::-1]}


seqio.TaskRegistry.add(
    "reverse_words",
    source=seqio.TfdsDataSource("reversed_words:1.0.0", splits=["train"]),
    preprocessors=[seqio.preprocessors.tokenize_and_append_eos],
    output_features=FEATURES,
)
