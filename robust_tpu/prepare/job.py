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
from typing import Any, Dict, Iterable, Iterator, NamedTuple

from ..base import arguments
from ..base.extras import require
from . import tfds_internals
from .options import PrepareOptions
from .plan import Plan
from .streams import StreamServer

# Files in the build process's temporary folder.
JOB_FILE = "job.pickle"
OUTPUT_FILE = "output.log"
STACKS_FILE = "stacks.txt"
BUILDING_VARIABLE = "ROBUST_TPU_BUILDING"  # In a build process and its descendants, the folder that is being built.
_registry_lock = threading.RLock()  # cloudpickle's registry of modules to pickle by value is global.


class Job(NamedTuple):
    plan: Plan
    options: PrepareOptions
    checksums: tfds_internals.Checksums


class _GlobalName(NamedTuple):
    module: str
    name: str


_Definitions = Dict[_GlobalName, Any]  # Top-level functions and classes that are sent with their code.


def pack(plan: Plan, options: PrepareOptions, streams: StreamServer) -> bytes:
    """Three pickles: the caller's settings, the job, and the definitions that the job brings along.

    The job includes the builder's code if the build process could not, or must not, import it.
    """
    modules = {sys.modules.get(cls.__module__) for cls in plan.builder_class.__mro__}
    unimportable = [module for module in modules if module and not _is_importable(module)]
    modules_sent = {"__main__"} | {module.__name__ for module in unimportable}
    content = io.BytesIO()
    definitions: _Definitions = {}
    try:
        with pickling_by_value(unimportable):
            pickler = _make_pickler(content, streams, modules_sent, definitions)
            pickler.dump(_CallerSettings())
            pickler.dump(Job(plan, options, tfds_internals.checksums_of(plan.builder_class)))
            pickler.dump(dict(definitions))  # A copy, since pickling adds to `definitions`.
    except Exception as error:
        rule = f"its builder or an argument cannot be sent to the build process: {error}"
        fix = "Open files, locks and connections inside the builder's methods, and give a Beam runner by its name."
        arguments.refuse("dataset", plan.target.name, rule, fix)
    return content.getvalue()


def unpack(content: bytes) -> Job:
    """Give this process the caller's settings and definitions, and return the job."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    settings: _CallerSettings = unpickler.load()
    settings.apply()  # Loading the job may need the caller's sys.path.

    job: Job = unpickler.load()
    tfds_internals.set_checksums(job.plan.builder_class, job.checksums)

    definitions: _Definitions = unpickler.load()
    for (module_name, name), value in definitions.items():  # A builder's process pool pickles them by name.
        module = sys.modules.setdefault(module_name, types.ModuleType(module_name))
        setattr(module, name, value)
    return job


@contextlib.contextmanager
def pickling_by_value(modules: Iterable[Any]) -> Iterator[None]:
    """Have cloudpickle send the code of these modules' functions and classes, instead of their names."""
    cloudpickle = _cloudpickle()
    with _registry_lock, contextlib.ExitStack() as stack:
        for module in modules:
            name = module.__name__
            if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _CallerSettings:
    """The settings of the calling process, which a builder expects to meet in the build process too."""

    def __init__(self) -> None:
        self._path = list(sys.path)
        self._argv = list(sys.argv)
        self._working_folder = os.getcwd()
        self._environ = dict(os.environ)
        for name in (BUILDING_VARIABLE, "TMPDIR"):  # The build process has its own.
            self._environ.pop(name, None)
        self._start_method = multiprocessing.get_start_method(allow_none=True)

        # A process that multiprocessing spawns imports the script by these attributes of __main__.
        main = vars(sys.modules["__main__"])
        self._main_attributes = {}
        if "__file__" in main:
            self._main_attributes["__file__"] = main["__file__"]
        if main.get("__spec__"):
            self._main_attributes["__spec__"] = types.SimpleNamespace(name=main["__spec__"].name)

    def apply(self) -> None:
        sys.path[:0] = [entry for entry in self._path if entry not in sys.path]
        sys.argv[:] = self._argv
        os.environ.update(self._environ)
        os.chdir(self._working_folder)
        multiprocessing.set_start_method(self._start_method, force=True)
        vars(sys.modules["__main__"]).update(self._main_attributes)


def _cloudpickle() -> Any:
    return require("cloudpickle", extra="tfds", feature="prepare_tfds")


def _is_importable(module: Any) -> bool:
    """Whether another process can import the module, without that import calling `prepare_tfds` again."""
    is_being_imported = getattr(module.__spec__, "_initializing", False)
    if is_being_imported:
        return False
    package = module.__name__.partition(".")[0]
    if package == "__main__":  # cloudpickle sends its code unasked.
        return True
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, None) for finder in finders)


def _make_pickler(file: io.BytesIO, streams: StreamServer, modules_sent: set[str], definitions: _Definitions) -> Any:
    """A pickler that adds to `definitions` each top-level function and class of `modules_sent` that it meets."""
    from google.protobuf.message import Message

    class Pickler(_cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # The protocol buffers in a Beam runner claim a module that does not exist.
            if isinstance(value, Message) and type(value).__module__ not in sys.modules:
                return _parse_protobuf, (value.DESCRIPTOR.full_name, value.SerializeToString())
            if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which tracebacks need.
                return marshal.loads, (marshal.dumps(value),)
            if _is_top_level_definition(value, modules_sent):
                definitions[_GlobalName(value.__module__, value.__qualname__)] = value
            return streams.reduce(value) or super().reducer_override(value)

    tfds_internals.make_lazy_modules_picklable()
    return Pickler(file)


def _is_top_level_definition(value: Any, modules: set[str]) -> bool:
    if not isinstance(value, (type, types.FunctionType)) or value.__module__ not in modules:
        return False
    return vars(sys.modules[value.__module__]).get(value.__qualname__) is value


def _parse_protobuf(type_name: str, content: bytes) -> Any:
    from google.protobuf import symbol_database

    return symbol_database.Default().GetSymbol(type_name).FromString(content)
