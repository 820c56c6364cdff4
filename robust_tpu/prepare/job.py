"""Packs what a build needs for the build process, and unpacks it there."""

from __future__ import annotations

import contextlib
import io
import marshal
import multiprocessing
import os
import pickle
import sys
import threading
import types
from typing import Any, Iterable, Iterator

from ..base import arguments
from ..base.extras import require
from . import tfds_internals
from .options import BUILDING, PrepareOptions
from .plan import Plan
from .streams import Streams

JOB, OUTPUT, STACKS = "job.pickle", "output.log", "stacks.txt"  # In the build process's temporary folder.
_by_value_lock = threading.RLock()  # cloudpickle's registry is global.


def pack(plan: Plan, options: PrepareOptions, streams: Streams) -> bytes:
    """Pickles of the job, with the code of a builder that the build process could not, or must not, import."""
    modules = {sys.modules.get(cls.__module__) for cls in plan.builder_class.__mro__}
    unimportable = [module for module in modules if module and not _imports(module)]
    content = io.BytesIO()
    definitions: dict[tuple[str, str], Any] = {}
    try:
        with by_value(unimportable):
            pickler = _pickler(
                content, streams, {"__main__", *(module.__name__ for module in unimportable)}, definitions
            )
            pickler.dump(_Caller())
            pickler.dump((plan, options, tfds_internals.checksums_of(plan.builder_class)))
            pickler.dump(dict(definitions))
    except Exception as error:
        rule = f"its builder or an argument cannot be sent to the build process: {error}"
        fix = "Open files, locks and connections inside the builder's methods, and give a Beam runner by its name."
        arguments.refuse("dataset", plan.target.name, rule, fix)
    return content.getvalue()


def unpack(content: bytes) -> tuple[Plan, PrepareOptions]:
    unpickler = pickle.Unpickler(io.BytesIO(content))
    unpickler.load().imitate()
    plan, options, checksums = unpickler.load()
    tfds_internals.set_checksums(plan.builder_class, checksums)
    for (module, name), value in unpickler.load().items():  # A process pool pickles them by name.
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, value)
    return plan, options


@contextlib.contextmanager
def by_value(modules: Iterable[Any]) -> Iterator[None]:
    """Have cloudpickle send the code of these modules' functions and classes, instead of their names."""
    cloudpickle = _cloudpickle()
    with _by_value_lock, contextlib.ExitStack() as stack:
        for module in modules:
            name = module.__name__
            if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Caller:
    """The settings of the calling process that a builder would have met there."""

    def __init__(self) -> None:
        main = vars(sys.modules["__main__"])
        self._path, self._argv, self._folder = list(sys.path), list(sys.argv), os.getcwd()
        self._environ = {name: value for name, value in os.environ.items() if name not in (BUILDING, "TMPDIR")}
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._main = {"__file__": main["__file__"]} if "__file__" in main else {}
        if main.get("__spec__"):
            self._main["__spec__"] = types.SimpleNamespace(name=main["__spec__"].name)

    def imitate(self) -> None:
        sys.path[:0], sys.argv[:] = [entry for entry in self._path if entry not in sys.path], self._argv
        os.environ.update(self._environ)
        os.chdir(self._folder)
        multiprocessing.set_start_method(self._start_method, force=True)
        vars(sys.modules["__main__"]).update(self._main)  # A spawned process imports the script by these.


def _cloudpickle() -> Any:
    return require("cloudpickle", extra="tfds", feature="prepare_tfds")


def _imports(module: Any) -> bool:
    """Whether another process can import the module, and without coming to this very call."""
    if getattr(module.__spec__, "_initializing", False):
        return False
    package = module.__name__.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return package == "__main__" or any(finder.find_spec(package, None) for finder in finders)


def _pickler(file: io.BytesIO, streams: Streams, sent: set[str], definitions: dict[tuple[str, str], Any]) -> Any:
    """A pickler that adds the top-level functions and classes of the modules in `sent` to `definitions`."""
    from google.protobuf.message import Message

    class Pickler(_cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # The protocol buffers in a Beam runner claim a module that does not exist.
            if isinstance(value, Message) and type(value).__module__ not in sys.modules:
                return _message, (value.DESCRIPTOR.full_name, value.SerializeToString())
            if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which tracebacks need.
                return marshal.loads, (marshal.dumps(value),)
            if isinstance(value, (type, types.FunctionType)) and value.__module__ in sent:
                module, name = value.__module__, value.__qualname__
                if vars(sys.modules[module]).get(name) is value:
                    definitions[module, name] = value
            return streams.reduce(value) or super().reducer_override(value)

    tfds_internals.make_lazy_modules_picklable()
    return Pickler(file)


def _message(name: str, content: bytes) -> Any:
    from google.protobuf import symbol_database

    return symbol_database.Default().GetSymbol(name).FromString(content)
