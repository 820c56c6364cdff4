"""Feeds the build process with data that cannot be pickled: the caller's generators and tf.data.Datasets."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Iterator, NamedTuple

from ..base.failures import transient
from ..errors import PrepareError
from .error_reports import describe_error


class _Stream(NamedTuple):
    """How the build process reaches one of the caller's sources."""

    address: Any
    authkey: bytes
    source_id: int


class StreamServer:
    """The caller's end. It iterates each source on a thread, for as long as the build process reads."""

    def __init__(self) -> None:
        self._sources: dict[int, Any] = {}
        self._listener: Listener | None = None
        self._authkey = os.urandom(32)

    def reduce(self, value: Any) -> Any:
        """If `value` is a generator or a dataset, start to serve it, and return how to pickle it. Otherwise None."""
        if any(cls.__name__ == "DatasetV2" for cls in type(value).__mro__):
            return _receive_dataset, (self._add_source(value), value.element_spec)
        if inspect.isgenerator(value):
            return _receive_items, (self._add_source(value),)
        return None

    def close(self) -> None:
        listener = self._listener
        if listener is None:
            return
        self._listener = None
        # One more connection wakes the thread that waits in `accept`.
        with contextlib.suppress(OSError), Client(listener.address, authkey=self._authkey) as connection:
            connection.send(None)

    def _add_source(self, source: Any) -> _Stream:
        if self._listener is None:
            self._listener = Listener(authkey=self._authkey)
            name = "robust_tpu streams"
            threading.Thread(target=self._accept, args=(self._listener,), name=name, daemon=True).start()
        self._sources[id(source)] = source
        return _Stream(self._listener.address, self._authkey, id(source))

    def _accept(self, listener: Listener) -> None:
        with listener:
            while self._listener is listener:
                with contextlib.suppress(OSError, EOFError):
                    connection = listener.accept()
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        """Send each item in a list of its own, then any error, and last an empty list."""
        with connection, contextlib.suppress(OSError, EOFError):
            source = self._sources.get(connection.recv(), ())
            try:
                for item in source:
                    connection.send([item])
            except Exception as error:
                failure = PrepareError(f"The builder's data failed: {describe_error(error)}")
                connection.send(transient(failure, because=error))
            connection.send([])


# The build process's end


def _receive_items(stream: _Stream) -> Iterator[Any]:
    with Client(stream.address, authkey=stream.authkey) as connection:
        connection.send(stream.source_id)
        while True:
            message = connection.recv()
            if isinstance(message, Exception):
                raise message
            if not message:
                return
            yield message[0]


def _receive_dataset(stream: _Stream, element_spec: Any) -> Any:
    import tensorflow as tf

    return tf.data.Dataset.from_generator(lambda: _receive_items(stream), output_signature=element_spec)
