"""Every private name of TensorFlow's sessions, hooks and Estimators that this package relies on."""

from __future__ import annotations

import inspect
from types import FrameType, ModuleType
from typing import Any, Callable, Iterator, NamedTuple

from ...base.extras import require
from ...base.patches import Patches

tf = require("tensorflow", extra="tensorflow", feature="Watching a TensorFlow session").compat.v1

# The names of TPUEstimator's feed threads.
INFEED_THREAD = "InfeedController"
OUTFEED_THREAD = "OutfeedController"

# The code that creates a MonitoredSession is within this many frames of its constructor. Any frame further up belongs
# to another session, in whose hook this session is created.
_CREATOR_FRAMES = 4


# Finding the session that a hook belongs to.


class SessionContext(NamedTuple):
    """A MonitoredSession under construction, and what the frames that create it tell about it."""

    session: Any
    hooks: list[Any]
    is_training: bool
    model_dir: str | None
    is_unbounded_evaluation: bool  # It is for an Estimator's `evaluate`, with no number of steps.


def find_session_context() -> SessionContext:
    """Call this from a hook's `begin`. Hooks are not told of their session's creation, recovery or failure."""
    frames = list(_stack_frames())
    depth = _depth_of_constructor(frames)
    session = frames[depth].f_locals["self"]
    hooks = session._hooks
    creators = frames[depth + 1 : depth + 1 + _CREATOR_FRAMES]
    creator_names = {frame.f_code.co_name for frame in creators}
    stops_at_step = any(isinstance(hook, tf.train.StopAtStepHook) for hook in hooks)
    limits_evaluation = any(getattr(hook, "_num_evals", None) is not None for hook in hooks)
    return SessionContext(
        session=session,
        hooks=hooks,
        is_training="MonitoredTrainingSession" in creator_names or stops_at_step,
        model_dir=_find_model_dir(creators, hooks),
        is_unbounded_evaluation="_evaluate_once" in creator_names and not limits_evaluation,
    )


def _stack_frames() -> Iterator[FrameType]:
    """This thread's frames, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _depth_of_constructor(frames: list[FrameType]) -> int:
    from tensorflow.python.training import monitored_session

    constructor = monitored_session._MonitoredSession.__init__.__code__
    for depth, frame in enumerate(frames):
        if frame.f_code is constructor:
            return depth
    raise RuntimeError("StallHook.begin() is for a MonitoredSession to call. In a loop of your own, use Watchdog.")


def _find_model_dir(creators: list[FrameType], hooks: list[Any]) -> str | None:
    """The Estimator's folder, or else the folder of a CheckpointSaverHook."""
    for frame in creators:
        # Reading the locals of the user's frames would keep their values alive.
        if "tensorflow_estimator" in frame.f_code.co_filename:
            model_dir = getattr(frame.f_locals.get("self"), "_model_dir", None)
            if model_dir:
                return model_dir
    for hook in checkpoint_hooks(hooks):
        if hook._checkpoint_dir:
            return hook._checkpoint_dir
    return None


# Sessions.


def wrap_life_cycle(
    patches: Patches,
    context: SessionContext,
    *,
    start: Callable[..., Any],
    connect: Callable[..., Any],
    save: Callable[..., Any],
    close: Callable[..., Any],
) -> None:
    """Wrap the stages of a MonitoredSession's life that have no public method.

    No wrapper is in place until every hook's `begin` has returned.

    Args:
        patches: Holds the wrappers.
        context: The session.
        start: Goes around each creation of a tf.Session together with the hooks' `after_create_session`.
        connect: Goes around the creation alone. It also gets the master and its config.
        save: Goes around the work of a CheckpointSaverHook.
        close: Goes around the hooks' `end` and the final close.
    """
    session = context.session
    creator_class = session._CoordinatedSessionCreator

    def make_watched_creator(**settings: Any) -> Any:
        del session._CoordinatedSessionCreator
        creator = creator_class(**settings)
        raw_creator = creator._session_creator
        master = getattr(raw_creator, "_master", "")
        config = getattr(raw_creator, "_config", None)
        patches.wrap(creator, "create_session", start)
        patches.wrap(raw_creator, "create_session", lambda stock: connect(stock, master, config))
        patches.wrap(session, "_close_internal", close)
        for hook in checkpoint_hooks(context.hooks):
            patches.wrap(hook, "_save", save)
            patches.wrap(hook, "after_create_session", save)  # It writes the graph.
        return creator

    session._CoordinatedSessionCreator = make_watched_creator


def is_watched(session: Any) -> bool:
    """Whether `wrap_life_cycle` has been called for a session that is under construction."""
    return "_CoordinatedSessionCreator" in vars(session)


def abandon_queue_runners(session: Any) -> None:
    """Closing would wait two minutes for the queue runners, and then raise their errors in place of a StallError."""
    coordinator = session._coordinated_creator.coord
    if coordinator is not None:
        coordinator.join = lambda *args, **kwargs: None


def is_users_run(fetches: Any) -> bool:
    """Whether a run is the one that the user asked the MonitoredSession for, rather than a hook's own."""
    return type(fetches) is dict and "caller" in fetches


def is_saver_run(fetches: Any) -> bool:
    """Whether a run comes from `Saver.save`, which fetches a tensor by its name."""
    if type(fetches) is not str:
        return False
    codes = (frame.f_code for frame in _stack_frames())
    return any(code.co_name == "save" and code.co_filename.endswith("saver.py") for code in codes)


def unfinalize(graph: Any) -> None:
    """Allow new ops in a graph that a MonitoredSession has finalized."""
    graph._unsafe_unfinalize()


# Hooks.


class HookMethod(NamedTuple):
    hook: Any
    name: str


def calls_in_other_sessions(hooks: list[Any]) -> Iterator[HookMethod]:
    """The methods of TPUEstimator's hooks that reach the worker through a session of their own."""
    for hook in hooks:
        if _has_base_class(hook, "TPUInfeedOutfeedSessionHook"):  # It initializes the TPU.
            yield HookMethod(hook, "after_create_session")
        elif _has_base_class(hook, "GracefulShutdownHook"):  # It asks the worker about preemption.
            yield HookMethod(hook, "after_create_session")
            yield HookMethod(hook, "after_run")


def last_step(hooks: list[Any]) -> int | None:
    """The step at which the stop hook of an Estimator or a TPUEstimator will end training."""
    stop_hooks = [hook for hook in hooks if type(hook).__name__.endswith("StopAtStepHook")]
    last_steps = [int(hook._last_step) for hook in stop_hooks if getattr(hook, "_last_step", None)]
    return min(last_steps, default=None)


def checkpoint_hooks(hooks: list[Any]) -> list[Any]:
    return [hook for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]


def global_step_of(saver_hook: Any) -> Any:
    return saver_hook._global_step_tensor


def last_scheduled_step(saver_hook: Any) -> int | None:
    """The step at which a CheckpointSaverHook's own timer last made it save."""
    return saver_hook._timer.last_triggered_step()


def save_now(saver_hook: Any, session: Any, step: int) -> bool:
    """Make a CheckpointSaverHook save. Returns whether one of its listeners asks for training to stop."""
    return saver_hook._save(session, step)


def wrap_get_saver(hooks_module: ModuleType, wrapper: Callable[..., Any]) -> None:
    """Wrap the method from which every CheckpointSaverHook gets its Saver."""
    Patches().wrap(hooks_module.CheckpointSaverHook, "_get_saver", wrapper)


# Estimators.


def is_tpu_estimator(estimator: Any) -> bool:
    return _has_base_class(estimator, "TPUEstimator")


def uses_tpu(estimator: Any) -> bool:
    tpu_context = getattr(estimator, "_ctx", None)
    return bool(getattr(tpu_context, "_use_tpu", False))


def evaluates_off_tpu(estimator: Any) -> bool:
    return uses_tpu(estimator) and not estimator._ctx._eval_on_tpu


def _has_base_class(instance: Any, class_name: str) -> bool:
    """Like `isinstance`, without importing the class."""
    return any(base.__name__ == class_name for base in type(instance).__mro__)
