"""What the probe adds to the cheapest call there is: a one-rank gloo all_reduce of 4 floats."""

import statistics
import subprocess
import sys
import tempfile

PAIRS = 5
JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.ones(4)
def seconds_per_call(calls=5000):
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor)
    return (time.perf_counter() - start) / calls
print(sorted(seconds_per_call() for _ in range(5))[2])
dist.destroy_process_group()
"""


def measure(prefix: list[str]) -> float:
    return float(subprocess.run([*prefix, sys.executable, "-c", JOB], capture_output=True, check=True).stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        doctor = [sys.executable, "-m", "nccl_doctor", "run", "--run-dir", directory, "--"]
        pairs = [(measure([]), measure(doctor)) for _ in range(PAIRS)]
    bare, watched = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
    ratio = statistics.median(with_probe / without for without, with_probe in pairs)
    print(f"all_reduce: {bare:.0f} us bare, {watched:.0f} us watched, {ratio:.2f} times (median of {PAIRS} pairs)")


if __name__ == "__main__":
    main()
