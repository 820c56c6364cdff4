"""Running datasets in a session."""

import pytest
import tensorflow as tf


def drain(make_dataset, target=""):
    """The batches of a dataset that is built in a graph, as on every stack it can be."""
    with tf.Graph().as_default(), tf.compat.v1.Session(target) as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(make_dataset())
        batch, batches = iterator.get_next(), []
        session.run(iterator.initializer)
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                batches.append(session.run(batch))
    return batches
