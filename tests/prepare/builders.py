"""Small real builders, and ways to look at what they make."""

import hashlib
import io
import os
import tarfile
from pathlib import Path

import tensorflow_datasets as tfds
from tensorflow_datasets.core.download.checksums import UrlInfo

from robust_tpu.prepare import stalls, tfds_internals
from robust_tpu.prepare.build.run import build

DATASET = "toy/1.0.0"


class Toy(tfds.core.GeneratorBasedBuilder):
    """Fifty texts in two splits, with nothing to download."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()}))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(range(40)), "test": self._generate_examples(range(40, 50))}

    def _generate_examples(self, items):
        for key, item in enumerate(items):
            yield key, {"text": str(item)}


def toy(texts=None, **attributes):
    """A builder class named toy, whose one split holds `texts(dl_manager)`."""
    if texts:
        attributes["_split_generators"] = lambda self, manager: {"train": self._generate_examples(texts(manager))}
    return type(Toy)("Toy", (Toy,), {"name": "toy", "__module__": __name__, **attributes}, skip_registration=True)


def downloading(*urls):
    """A builder class with one example for each URL's text. No checksum is known."""
    return toy(lambda manager: [file.read_text() for file in manager.download(list(urls))])


def unpacking(url, expected=None, **attributes):
    """A builder class with one example for each file in an archive, whose checksum is that of `expected`."""

    def texts(manager):
        folder = manager.download_and_extract(url)
        return [file.read_text() for file in (sorted(folder.iterdir()) if folder.is_dir() else [folder])]

    return toy(texts, url_infos=url_infos(url, expected), **attributes)


def url_infos(url, content):
    if content is None:
        return None
    return {url: UrlInfo(tfds.core.utils.Size(len(content)), hashlib.sha256(content).hexdigest(), url.split("/")[-1])}


def archive(count=20):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for number in range(count):
            text = hashlib.sha512(b"%d" % number).hexdigest().encode()
            member = tarfile.TarInfo(f"{number:03}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))
    return content.getvalue()


def examples(folder):
    """Each split's texts, in order, as stock TFDS reads them without the builder's code."""
    splits = tfds.builder_from_directory(folder).as_dataset()
    return {str(name): [example["text"].decode() for example in tfds.as_numpy(split)] for name, split in splits.items()}


def texts_in(builder):
    return sorted(examples(builder.data_dir)["train"])


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def leftovers(*folders):
    paths = [path for folder in (*folders, os.environ["ROBUST_TPU_CACHE"]) for path in Path(folder).rglob("*")]
    return [path for path in paths if "incomplete" in path.name or ".tmp" in path.name or path.parent.name == "partial"]


def build_here(plan, options, reporter):
    """Stands in for `process.run_build`, to spare a test the import of TensorFlow in another process."""
    with tfds_internals.without_public_bucket():
        stalls.call_watched(reporter, lambda meter: build(plan, options, meter))
