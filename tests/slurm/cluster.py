"""A real Slurm of three nodes, on this machine's loopback."""

import contextlib
import getpass
import os
import socket

from tests.support import loopback, processes

NODES = 3
_CONFIG = """\
ClusterName=test
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=30
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
NodeName=n[1-3] NodeHostname={hostname} NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=4
PartitionName=p Nodes=ALL Default=YES State=UP
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, home):
        super().__init__()
        self._home = home
        self._env = {**os.environ, "SLURM_CONF": str(home / "slurm.conf")}

    def start(self):
        assert loopback.is_confined(), "Slurm runs with no authentication here, so it needs a network namespace."
        processes.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Its look-ups want a second address.
        hostname = socket.gethostname().partition(".")[0]
        config = _CONFIG.format(hostname=hostname, user=getpass.getuser(), home=self._home)
        (self._home / "slurm.conf").write_text(config)
        self._serve("controller", "slurmctld", "-D")
        for number in range(1, NODES + 1):
            (self._home / f"n{number}").mkdir()
            self._serve(f"n{number}", "slurmd", "-D", "-N", f"n{number}")
        processes.wait_until(lambda: self._run("sinfo", "-h", "-t", "idle", "-o", "%D").stdout.strip() == str(NODES))
        self.callback(self._cancel_all)

    def call(self, *command):
        result = self._run(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def state(self, job):
        return self.call("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def _run(self, *command):
        return processes.run(*command, env=self._env, timeout=60)

    def _serve(self, name, *command):
        log = self.enter_context(open(self._home / f"{name}.log", "w"))  # noqa: SIM115
        self.enter_context(processes.started(*command, env=self._env, stdout=log, stderr=log))

    def _cancel_all(self):
        self.call("scancel", "--partition", "p")
        processes.wait_until(lambda: not self.call("squeue", "-h"), 90)
