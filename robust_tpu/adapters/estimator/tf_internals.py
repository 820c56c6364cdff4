"""Every private name of TensorFlow that the hooks rely on."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from ...base.extras import require
from ...base.patches import Patches

tf = require("tensorflow", extra="tensorflow", feature="Watching a TensorFlow session").compat.v1

# The names of TPUEstimator's feed threads.
INFEED_THREAD = "InfeedController"
OUTFEED_THREAD = "OutfeedController"


class Origin(NamedTuple):
    """The MonitoredSession that is calling its hooks' `begin`, and what its callers tell about it."""

    session: Any
    hooks: list[Any]
    training: bool
    model_dir: str | None
    unbounded_evaluation: bool  # An Estimator's, with no number of steps.


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_origin() -> Origin:
    """Call this from a hook's `begin`. Hooks are not told of their session's creation, recovery or failure."""
    from tensorflow.python.training import monitored_session

    constructor = monitored_session._MonitoredSession.__init__.__code__
    frames = list(_callers())
    depth = next((depth for depth, frame in enumerate(frames) if frame.f_code is constructor), None)
    if depth is None:
        raise RuntimeError("StallHook.begin() is for a MonitoredSession to call. In a loop of your own, use Watchdog.")
    session = frames[depth].f_locals["self"]
    # Its maker is a few frames up. Anything further belongs to another session, in whose hook this one is made.
    makers = frames[depth + 1 : depth + 5]
    training = any(frame.f_code.co_name == "MonitoredTrainingSession" for frame in makers)
    training = training or any(isinstance(hook, tf.train.StopAtStepHook) for hook in session._hooks)
    evaluates = any(frame.f_code.co_name == "_evaluate_once" for frame in makers)
    is_unbounded = evaluates and all(getattr(hook, "_num_evals", None) is None for hook in session._hooks)
    return Origin(session, session._hooks, training, _model_dir(makers, session._hooks), is_unbounded)


def last_step(hooks: list[Any]) -> int | None:
    """Where the stop hook of an Estimator or a TPUEstimator will end training."""
    stop_hooks = [hook for hook in hooks if type(hook).__name__.endswith("StopAtStepHook")]
    return min((int(hook._last_step) for hook in stop_hooks if getattr(hook, "_last_step", None)), default=None)


def add_to_finalized(graph: Any, build: Callable[[], Any]) -> Any:
    graph._unsafe_unfinalize()
    with graph.as_default():
        return build()


def _model_dir(makers: list[FrameType], hooks: list[Any]) -> str | None:
    # Only TensorFlow's frames: reading the locals of the user's would keep their values alive.
    estimators = [frame.f_locals.get("self") for frame in makers if "tensorflow_estimator" in frame.f_code.co_filename]
    folders = [getattr(estimator, "_model_dir", None) for estimator in estimators]
    folders += [hook._checkpoint_dir for hook in checkpoint_hooks(hooks)]
    return next(filter(None, folders), None)


def checkpoint_hooks(hooks: list[Any]) -> list[Any]:
    return [hook for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]


def calls_in_other_sessions(hooks: list[Any]) -> Iterator[tuple[Any, str]]:
    """The methods of TPUEstimator's hooks that reach the worker through a session of their own."""
    for hook in hooks:
        if _is_a(hook, "TPUInfeedOutfeedSessionHook"):
            yield hook, "after_create_session"  # It initializes the TPU.
        elif _is_a(hook, "GracefulShutdownHook"):
            yield from ((hook, "after_create_session"), (hook, "after_run"))  # It asks about preemption.


def _is_a(thing: Any, class_name: str) -> bool:
    return any(parent.__name__ == class_name for parent in type(thing).__mro__)


def wrap_life_cycle(
    patches: Patches,
    origin: Origin,
    *,
    start: Callable[..., Any],
    connect: Callable[..., Any],
    save: Callable[..., Any],
    close: Callable[..., Any],
) -> None:
    """Wrap the stages of a MonitoredSession's life that have no public method.

    `start` goes around each making of a session together with the hooks' `after_create_session`, and `connect`
    around the making alone; it also gets the master and its config. `save` goes around a checkpoint hook's work, and
    `close` around the hooks' `end` and the final close. No wrapper is in place until all hooks' `begin` has passed.
    """
    make_creator = origin.session._CoordinatedSessionCreator

    def make_watched_creator(**settings: Any) -> Any:
        del origin.session._CoordinatedSessionCreator
        creator = make_creator(**settings)
        inner = creator._session_creator
        address = getattr(inner, "_master", ""), getattr(inner, "_config", None)
        patches.wrap(creator, "create_session", start)
        patches.wrap(inner, "create_session", lambda original: connect(original, *address))
        patches.wrap(origin.session, "_close_internal", close)
        for hook in checkpoint_hooks(origin.hooks):
            patches.wrap(hook, "_save", save)
            patches.wrap(hook, "after_create_session", save)  # It writes the graph.
        return creator

    origin.session._CoordinatedSessionCreator = make_watched_creator


def abandon_queue_runners(session: Any) -> None:
    """Closing would wait two minutes for their threads, and then raise their errors in place of ours."""
    coordinator = session._coordinated_creator.coord
    if coordinator is not None:
        coordinator.join = lambda *args, **kwargs: None


def is_hooked_run(fetches: Any) -> bool:
    """Whether this is the run that the user asked for, rather than a hook's own."""
    return type(fetches) is dict and "caller" in fetches


def is_saver_run(fetches: Any) -> bool:
    return type(fetches) is str and any(
        frame.f_code.co_name == "save" and frame.f_code.co_filename.endswith("saver.py") for frame in _callers()
    )


def uses_tpu(estimator: Any) -> bool:
    return bool(getattr(getattr(estimator, "_ctx", None), "_use_tpu", False))


def evaluates_off_tpu(estimator: Any) -> bool:
    return uses_tpu(estimator) and not estimator._ctx._eval_on_tpu


def is_tpu_estimator(estimator: Any) -> bool:
    return _is_a(estimator, "TPUEstimator")


def is_watched(session: Any) -> bool:
    return "_CoordinatedSessionCreator" in vars(session)
