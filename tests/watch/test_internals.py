"""Fails, by name, when TensorFlow moves something private that adapters/estimator/tf_internals.py relies on."""

import inspect

import pytest
import tensorflow.compat.v1 as tf

from robust_tpu.adapters.estimator import tf_internals

from . import jobs


def test_the_private_names_of_a_monitored_session(tmp_path):
    with tf.Graph().as_default():
        jobs.model(1.0)
        with tf.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as session:
            creator = session._coordinated_creator
            assert isinstance(creator, session._CoordinatedSessionCreator)
            assert (creator._session_creator._master, creator._session_creator._config) == ("", None)
            assert isinstance(creator.coord, tf.train.Coordinator)
            assert list(inspect.signature(session._close_internal).parameters) == ["exception_type"]
            (saver,) = tf_internals.checkpoint_hooks(session._hooks)
            assert saver._checkpoint_dir == str(tmp_path)
            assert callable(saver._save)
            assert callable(saver._get_saver)
            assert tf_internals.global_step_of(saver) is not None
            assert tf_internals.last_scheduled_step(saver) == 0


@pytest.mark.stacks("estimator", "legacy")
def test_the_private_names_of_tpu_estimator(tmp_path):
    from tensorflow.python.tpu import session_support
    from tensorflow_estimator.python.estimator.tpu import tpu_estimator

    estimator = jobs.make_estimator("use_tpu", tmp_path)
    assert estimator._model_dir == str(tmp_path)
    assert tf_internals.uses_tpu(estimator)
    assert not tf_internals.evaluates_off_tpu(estimator)
    source = inspect.getsource(tpu_estimator.TPUInfeedOutfeedSessionHook)
    assert tf_internals.INFEED_THREAD in source
    assert tf_internals.OUTFEED_THREAD in source
    assert len(list(tf_internals.calls_in_other_sessions([session_support.GracefulShutdownHook("")]))) == 2
