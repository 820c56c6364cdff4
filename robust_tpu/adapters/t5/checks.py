"""Putting validate_mesh in front of the calls by which T5 and Mesh TensorFlow reach a TPU."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any, Callable

import mesh_tensorflow as mtf
from absl import flags

from ...base.patches import Patches
from ...validate.mesh import validate_mesh
from ...watch.options import Options
from .bindings import Call, model_dimensions


def check_runs(utils: ModuleType, expected: Options) -> None:
    """`run` is what t5_mesh_transformer calls. It and MtfModel both call `get_estimator`."""

    def check_run(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_run(Call(run, args, kwargs), utils, expected)
        return run(*args, **kwargs)

    def check_estimator(get_estimator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_sizes(inspect.signature(get_estimator).bind(*args, **kwargs).arguments, utils, expected)
        return get_estimator(*args, **kwargs)

    Patches().wrap(utils, "run", check_run)
    Patches().wrap(utils, "get_estimator", check_estimator)


def check_models(module: ModuleType, expected: Options) -> None:
    """Only the mesh is checked when a model is made, since its batch size may be set later."""
    model_class = module.MtfModel

    def check(construct: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        call = Call(model_class, args, kwargs)
        if call["tpu"]:
            derived = {"topology": call["tpu_topology"], "model_parallelism": call["model_parallelism"]}
            mesh = {"mesh_shape": call["mesh_shape"]} if call["mesh_shape"] else derived
            _validate(expected, layout=call["layout_rules"], **mesh)
        construct(model, *args, **kwargs)

    Patches().wrap(model_class, "__init__", check)


def _check_run(run: Call, utils: ModuleType, expected: Options) -> None:
    if run.comes_from("mesh_shape", "tpu_mesh_shape"):
        shape = Call(utils.tpu_mesh_shape)
        mesh = {name: shape[name] for name in ("model_parallelism", "ensemble_parallelism")}
        mesh["topology"] = shape["tpu_topology"]
        made_for_a_tpu = True
    else:
        mesh = {"mesh_shape": run["mesh_shape"]}
        made_for_a_tpu = not run["mesh_devices"] and mtf.convert_to_shape(run["mesh_shape"] or []).size > 1
    # Without --tpu any mesh runs, on the CPU. Then it is checked only for a TPU type that the user has named.
    if run["tpu"] or (expected.tpu_type and made_for_a_tpu):
        sizes = {"batch_size": run["batch_size"], "sequence_length": run["sequence_length"]}
        _validate(expected, layout=run["layout_rules"], outer_batch_size=_outer_batch_size(utils), **mesh, **sizes)


def _check_sizes(given: dict[str, Any], utils: ModuleType, expected: Options) -> None:
    """By now a pretrained model's gin file has been read, so its dimensions are known."""
    validate_mesh(
        given["mesh_shape"],
        framework="mtf",
        layout=given["layout_rules"],
        batch_size=given["batch_size"],
        outer_batch_size=_outer_batch_size(utils),
        dimensions=model_dimensions(given["model_type"]),
        ignore=[*expected.ignore, "not-checked", "unused-layout"],
    )


def _outer_batch_size(utils: ModuleType) -> int | None:
    size = Call(utils.tpu_estimator_model_fn)["outer_batch_size"]
    return None if size == 1 else size


def _validate(expected: Options, **settings: Any) -> None:
    per_chip = flags.FLAGS["logical_cores_per_chip"].value
    validate_mesh(
        framework="mtf", tpu_type=expected.tpu_type, logical_cores_per_chip=per_chip, ignore=expected.ignore, **settings
    )
