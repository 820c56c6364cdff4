"""Small Beam builders, and stand-ins for clusters."""

import time
import types
from pathlib import Path

import apache_beam as beam
from apache_beam.metrics.monitoring_infos import int64_user_counter
from apache_beam.portability.api import beam_job_api_pb2 as job_api
from apache_beam.runners.dataflow.dataflow_metrics import DataflowMetrics
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PipelineResult
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy_tf

from .builders import toy


def beamed(texts):
    def _split_generators(self, dl_manager):
        return {"train": beam.Create(texts(dl_manager)) | beam.Map(slowly)}

    def slowly(text):
        time.sleep(600 if text == "block" else 0.02)
        return text, {"text": text}

    return toy(_split_generators=_split_generators)


def pipeline_of(texts):
    return beam.Create([(text, {"text": text}) for text in texts])


def lazy_pipeline():
    """As c4 and nsynth do, it hands Beam a nested function that uses a lazy module."""

    def example(path):
        return path, {"text": str(lazy_tf.io.gfile.exists(path))}

    return beam.Create(["/"]) | beam.Map(example)


def numbers(_):
    return [str(number) for number in range(50)]


def unpacked_paths(url):
    return beamed(lambda manager: [str(file) for file in manager.download_and_extract(url).iterdir()])


def dataflow_result(counts):
    """Beam's own view of a Dataflow job, none of whose bundles has been committed."""

    def update(value, **context):
        context = {"namespace": "train", "step": "s1", **context}
        name = types.SimpleNamespace(name="serialized_examples", origin="user", context=context)
        return types.SimpleNamespace(name=name, scalar=value, distribution=None)

    def get_job_metrics(_):
        return types.SimpleNamespace(metrics=[update(0), update(next(counts), tentative="true")])

    job = types.SimpleNamespace(job_id=lambda: "job", is_in_terminal_state=lambda: False)
    service = types.SimpleNamespace(get_job_metrics=get_job_metrics)
    return types.SimpleNamespace(metrics=lambda: DataflowMetrics(service, job))


def portable_result(counts):
    """The same for Flink, Spark and Prism."""

    def get_job_metrics(_):
        counter = int64_user_counter("train", "serialized_examples", next(counts), ptransform="Write")
        return job_api.GetJobMetricsResponse(metrics=job_api.MetricResults(attempted=[counter]))

    return PipelineResult(types.SimpleNamespace(GetJobMetrics=get_job_metrics), "job", None, None)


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
