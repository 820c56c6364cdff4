"""A small Beam builder, and a stand-in for a cluster."""

import time
import types
from pathlib import Path

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from .builders import toy


def beamed(texts):
    def _split_generators(self, dl_manager):
        return {"train": beam.Create(texts(dl_manager)) | beam.Map(slowly)}

    def slowly(text):
        time.sleep(600 if text == "block" else 0.02)
        return text, {"text": text}

    return toy(_split_generators=_split_generators)


def numbers(_):
    return [str(number) for number in range(50)]


def unpacked_paths(url):
    return beamed(lambda manager: [str(file) for file in manager.download_and_extract(url).iterdir()])


class Cluster(FnApiRunner):
    """Its job goes on for `seconds` after it is handed over. Cancelling it makes the file `receipt`."""

    def __init__(self, seconds=0, receipt=None):
        super().__init__()
        self.seconds, self.receipt = seconds, receipt

    def run_pipeline(self, pipeline, options):
        return types.SimpleNamespace(
            metrics=super().run_pipeline(pipeline, options).metrics,
            wait_until_finish=lambda: time.sleep(self.seconds),
            cancel=lambda: Path(self.receipt).touch(),
        )
