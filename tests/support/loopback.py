"""Keeps a process and its children on loopback."""

import atexit
import ctypes
import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def is_confined():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def confine():
    """Turn off cloud look-ups and, where Linux allows it, move to a network namespace with only loopback.

    Call it before any thread starts.
    """
    os.environ.update(NO_GCE_CHECK="true", NO_PROXY="*", no_proxy="*")
    if sys.platform != "linux" or is_confined():
        return
    uid, gid = os.getuid(), os.getgid()
    unshare = ctypes.CDLL(None).unshare
    if unshare(CLONE_NEWNET) != 0:
        if not _user_namespaces_work() or unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _user_namespaces_work():
    """Try one in a child first: some systems grant the namespace but no rights in it, and there is no way back."""
    return shutil.which("unshare") and subprocess.call(["unshare", "-rn", "true"], stderr=subprocess.DEVNULL) == 0


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def server_env():
    """The environment for a child that starts a TensorFlow server, which would listen on every interface."""
    return dict(os.environ) if is_confined() else dict(os.environ, LD_PRELOAD=_bind_shim())


@functools.lru_cache(maxsize=None)
def _bind_shim():
    if sys.platform != "linux" or not shutil.which("cc"):
        raise RuntimeError("To keep a TensorFlow server on loopback takes Linux, with network namespaces or with cc.")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    library = os.path.join(folder, "bind_loopback.so")
    source = Path(__file__).with_name("bind_loopback.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, str(source)], check=True)
    return library
