import pytest

from tests.support import processes

JOB = """
import hashlib, os, subprocess, sys, threading, time
from robust_tpu.adapters.estimator import workers

def work():
    os.nice(19)  # On Linux, of this thread alone.
    {work}

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rival = subprocess.Popen([sys.executable, "-c", "while True: pass"], stdout=subprocess.DEVNULL)
threading.Thread(target=work, daemon=True).start()
time.sleep(1)
print(workers.is_cpu_busy(), flush=True)
rival.kill()
os._exit(0)
"""


@pytest.mark.parametrize(
    ("work", "busy"), [("hashlib.pbkdf2_hmac('sha256', b'a', b'b', 10**9)", True), ("time.sleep(600)", False)]
)
def test_a_job_that_is_starved_of_the_cpu_is_told_from_one_that_waits(work, busy):
    assert processes.python("-c", JOB.format(work=work)).stdout == f"{busy}\n"
