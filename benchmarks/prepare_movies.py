"""TFDS's real `movie_rationales` builder, fed from loopback with a made-up archive of the real one's shape."""

import contextlib
import hashlib
import io
import json
import random
import tarfile

from tests.prepare.origin import Origin


def make_archive(reviews=2000):
    """A tar.gz of one small file a review, and three lists: 2,003 files and about 3.8 MB by default."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghilmnorst", k=rng.randint(2, 8))) for _ in range(8000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    files = dict.fromkeys(["train.jsonl", "val.jsonl", "test.jsonl"], "")
    for number in range(reviews):
        name, text = f"review_{number}.txt", rng.choices(words, weights, k=780)
        evidences = [[{"text": " ".join(text[at : at + 8])}] for at in range(0, 640, 80)]
        row = {"annotation_id": name, "classification": ("NEG", "POS")[number % 2], "evidences": evidences}
        files[f"docs/{name}"] = " ".join(text)
        files[{8: "val.jsonl", 9: "test.jsonl"}.get(number % 10, "train.jsonl")] += json.dumps(row) + "\n"
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=6) as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"movies/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


@contextlib.contextmanager
def served(reviews=2000):
    """Serve the archive, and yield the arguments of `builder_class`."""
    archive = make_archive(reviews)
    with Origin() as origin:
        yield origin.serve("movies.tar.gz", archive), len(archive), hashlib.sha256(archive).hexdigest()


def builder_class(url, size, checksum):
    """The real builder with another URL. Also turns off TFDS's look-up in its public bucket."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download.checksums import UrlInfo
    from tensorflow_datasets.core.utils import gcs_utils
    from tensorflow_datasets.text import movie_rationales

    gcs_utils._is_gcs_disabled = True

    class Movies(movie_rationales.MovieRationales, skip_registration=True):
        name = "movie_rationales"
        url_infos = {url: UrlInfo(tfds.core.utils.Size(int(size)), checksum, "movies.tar.gz")}  # noqa: RUF012

        def _split_generators(self, dl_manager):
            movie_rationales._DOWNLOAD_URL = url
            return super()._split_generators(dl_manager)

    return Movies


def allow_folder_renames():
    """Give TensorFlow's gs:// plugin, which stock TFDS needs it for, the folder rename of the built-in client.

    Like that client, this has the bucket copy and then delete each object, one after another.
    """
    import gcsfs
    import tensorflow as tf

    rename_file, bucket = tf.io.gfile.rename, gcsfs.GCSFileSystem(use_listings_cache=False)

    def rename(source, target, overwrite=False):
        source, target = str(source).rstrip("/"), str(target).rstrip("/")
        if not (source.startswith("gs://") and tf.io.gfile.isdir(source)):
            return rename_file(source, target, overwrite)
        for name in bucket.find(source):
            bucket.cp_file(name, target + f"gs://{name}"[len(source) :])
            bucket.rm_file(name)
        return None

    tf.io.gfile.rename = rename
