"""The implicit watchdog, which watches a script that sets up no watchdog of its own.

Such a script does not say when it makes a step, saves or evaluates. But a hang in a step should be caught after
`step_timeout`, while a save or an evaluation may take far longer. So this package works out what the script is doing,
from the library calls that it makes and from its stack:

1. Count calls (`recorder.py`, on the script's threads). The adapters tell `watchdog` of each call of a compiled
   function, each batch and each step number. The first report arms the watchdog. Most reports only increment a counter
   in `counters.py`, so they cost a step next to nothing.
2. Find the step loop (`step_loops.py`, `bytecode.py`). For a few calls in each tick, the stack is searched for the
   `for` or `while` loop that made the call. A loop that has made the same call three times is a step loop.
3. Locate the training thread (`places.py`). Its stack shows whether it is in an ordinary step, in rare work such as a
   save, or outside any step loop.
4. Report (`inspector.py`, on the monitor's thread). On each tick, the monitor's `Timers` are told where the training
   thread is and whether the counters have moved. They alone choose the deadline and decide that it has passed.

Two other jobs use the same reports and stacks. `sampler.py` and `iterator_gaps.py` measure how a step's time divides
between input, the devices and the host. `loss_search.py` and `result_tree.py` find the loss among the results of a
compiled function, so that it can be checked for NaN.

While the script has a watchdog of its own, the implicit one is disarmed.

Terms used throughout:

- The *owner* is the training thread: the main one, or the one that last ran Keras's `fit` or called `beat`.
- A *call* is a call of a compiled function, a batch taken, or a step reported.
- A *tick* is one round of the monitor's thread. There are ten a second.
- A *setback* is a stall that the script caught, or the death of its training thread. It makes the run a failure unless
  training goes on afterwards. See `watch.setbacks`.
"""

from .recorder import BEAT, KERAS, OPTIMIZER, PROFILER, SAVER, ImplicitWatchdog, watchdog

__all__ = ["BEAT", "KERAS", "OPTIMIZER", "PROFILER", "SAVER", "ImplicitWatchdog", "watchdog"]
