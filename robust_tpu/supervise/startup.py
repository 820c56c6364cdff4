"""The `sitecustomize` through which a Python under `robust-tpu run` gets its guard.

The supervisor copies this file to a folder that it puts first on PYTHONPATH. It takes that folder off again, so the
script and its subprocesses see the environment that they would have seen. Any Python may run it, even 2.7.
"""

import os
import sys

this = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to.
folder = os.path.dirname(__file__)

sys.path[:] = [entry for entry in sys.path if entry != folder]
sys.path_importer_cache.pop(folder, None)
entries = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != folder]
if entries:
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)

try:
    __import__("sitecustomize")  # The user's own. If there is none, Python ignores the ImportError.
finally:
    try:
        from robust_tpu.supervise.link import connect
    except (ImportError, SyntaxError) as error:
        with open(os.path.join(folder, "unguarded-" + str(os.getpid())), "w") as note:
            note.write(sys.executable + " cannot import robust_tpu (" + str(error) + ")\n")
    else:
        connect(folder)
