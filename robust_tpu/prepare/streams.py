"""Feeds the build process with data that cannot be pickled: the caller's generators and tf.data.Datasets."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Iterator

from ..base.failures import transient
from ..errors import PrepareError
from .tracebacks import describe


class Streams:
    """The caller's end. It iterates each source on a thread, for as long as the build process reads."""

    def __init__(self) -> None:
        self._sources: dict[int, Any] = {}
        self._listener: Listener | None = None
        self._key = os.urandom(32)

    def reduce(self, value: Any) -> Any:
        """How to pickle `value` as a stream, or None if it is no source."""
        is_dataset = any(cls.__name__ == "DatasetV2" for cls in type(value).__mro__)
        if not is_dataset and not inspect.isgenerator(value):
            return None
        if self._listener is None:
            self._listener = Listener(authkey=self._key)
            threading.Thread(
                target=self._accept, args=(self._listener,), name="robust_tpu streams", daemon=True
            ).start()
        self._sources[id(value)] = value
        stream = self._listener.address, self._key, id(value)
        return (_dataset, (stream, value.element_spec)) if is_dataset else (_items, stream)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            with contextlib.suppress(OSError), Client(listener.address, authkey=self._key) as connection:
                connection.send(None)

    def _accept(self, listener: Listener) -> None:
        with listener:
            while self._listener is listener:
                with contextlib.suppress(OSError, EOFError):
                    threading.Thread(target=self._serve, args=(listener.accept(),), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        """Send each item in a list, and then an empty list or an error."""
        with connection, contextlib.suppress(OSError, EOFError):
            source = self._sources.get(connection.recv(), ())
            try:
                for item in source:
                    connection.send([item])
            except Exception as error:
                connection.send(transient(PrepareError(f"The builder's data failed: {describe(error)}"), because=error))
            connection.send([])


def _items(address: str, key: bytes, source: int) -> Iterator[Any]:
    with Client(address, authkey=key) as connection:
        connection.send(source)
        while True:
            message = connection.recv()
            if isinstance(message, Exception):
                raise message
            if not message:
                return
            yield message[0]


def _dataset(stream: tuple[str, bytes, int], element_spec: Any) -> Any:
    import tensorflow as tf

    return tf.data.Dataset.from_generator(lambda: _items(*stream), output_signature=element_spec)
