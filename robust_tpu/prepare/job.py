"""Packs what a build needs for its journey to the build process."""

from __future__ import annotations

import io
import sys
from typing import Any

from ..base import arguments
from ..base.extras import require
from . import tfds_internals
from .options import Options
from .plan import Plan

JOB, OUTPUT, STACKS = "job.pickle", "output.log", "stacks.txt"  # In the build's temporary folder.


def pack(plan: Plan, options: Options) -> bytes:
    """A pickle of the job, with the code of a builder that the build process could not, or must not, import."""
    cloudpickle = require("cloudpickle", extra="tfds", feature="prepare_tfds")
    modules = {sys.modules.get(cls.__module__) for cls in plan.builder_class.__mro__}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [module for module in modules if module and module.__name__ not in registered and not _imports(module)]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(cloudpickle, (plan, options, tfds_internals.checksums_of(plan.builder_class)))
    except Exception as error:
        rule = f"its builder or an argument cannot be sent to the build process: {error}"
        fix = "Open files, locks and connections inside the builder's methods, and give a Beam runner by its name."
        arguments.refuse("dataset", plan.target.name, rule, fix)
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _imports(module: Any) -> bool:
    """Whether another process can import the module, and without coming to this very call."""
    if getattr(module.__spec__, "_initializing", False):
        return False
    package = module.__name__.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return package == "__main__" or any(finder.find_spec(package, None) for finder in finders)


def _dumps(cloudpickle: Any, job: Any) -> bytes:
    """Pickle protocol buffers by their names, since those in a Beam runner claim a module that does not exist."""
    from google.protobuf.message import Message

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Message) and type(value).__module__ not in sys.modules:
                return _message, (value.DESCRIPTOR.full_name, value.SerializeToString())
            return super().reducer_override(value)

    content = io.BytesIO()
    Pickler(content).dump(job)
    return content.getvalue()


def _message(name: str, content: bytes) -> Any:
    from google.protobuf import symbol_database

    return symbol_database.Default().GetSymbol(name).FromString(content)
