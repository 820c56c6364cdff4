"""How long `robust-tpu check` takes, beside an empty Python and the import that it avoids."""

import resource
import statistics
import subprocess
import sys
import time

TARGET_SECONDS = 0.3
CHECK = "-m robust_tpu check --tpu-type v3-8 --topology 2x2 --batch-size 128 --model-dir gs://bucket/out --json"


def measure(arguments, runs):
    """The median wall and CPU seconds of a fresh Python."""
    walls, cpus = [], []
    for _ in range(runs):
        wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        walls.append(time.perf_counter() - wall)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu)
    return statistics.median(walls), statistics.median(cpus)


def main():
    results = {
        "robust-tpu check": measure(CHECK.split(), 21),
        "python -c pass": measure(["-c", "pass"], 21),
        "import tensorflow": measure(["-c", "import tensorflow"], 3),
    }
    ours, our_cpu = results["robust-tpu check"]
    for name, (wall, cpu) in results.items():
        print(f"{name:<18} {wall:6.3f} s wall {cpu:6.3f} s CPU {cpu / our_cpu:6.2f} times the CPU of check")
    if ours > TARGET_SECONDS:
        sys.exit(f"over the target of {TARGET_SECONDS} s")


if __name__ == "__main__":
    main()
