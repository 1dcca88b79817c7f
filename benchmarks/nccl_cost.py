"""Measures what the probe adds on the host to a call of each NCCL backend, and to a tensor-parallel step.

It runs in the GPU lab: torch's side of a call is real, but CUDA and NCCL are stand-ins. It also measures the least that
each way of getting from a call into Python can cost, with callbacks that do nothing.
"""

import subprocess

from benchmarks.probe_cost import START, ratios
from tests.system.nccl.stacks import STACKS

CALL = """
tensor = torch.ones(4, device="cuda")
def once():
    dist.all_reduce(tensor)
"""
# 200 collectives, each behind a kernel. The host waits for its GPU once in a step.
TENSOR_PARALLEL = """
tensor = torch.ones(4, device="cuda")
def once():
    for _ in range(200):
        torch.cuda._sleep({nanoseconds})
        dist.all_reduce(tensor)
    torch.cuda.synchronize()
"""
STEP = 0.05
PIN = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
"""
FLOORS = """
import contextlib, statistics
tensor, group = torch.ones(4), dist.group.WORLD
below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed

@contextlib.contextmanager
def kernel():
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", lambda keys, *args: redispatch(keys & below, *args), "BackendSelect", with_keyset=True)
    yield
    library._destroy()

@contextlib.contextmanager
def hooks():
    group.register_pre_hook(99, lambda args: None), group.register_post_hook(99, lambda args: None)
    yield
    group.unregister_pre_hook(99), group.unregister_post_hook(99)

def turn(way):
    with way():
        began = time.perf_counter()
        for _ in range(500):
            dist.all_reduce(tensor)
        return (time.perf_counter() - began) / 500

for way in (kernel, hooks)[: 1 + hasattr(group, "register_pre_hook")]:
    pairs = [(turn(contextlib.nullcontext), turn(way)) for _ in range(30)]
    bare, ratio = statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)
    print(f"  empty {way.__name__}, on gloo and one core: {ratio:.2f} times the bare {bare * 1e6:.0f} us", flush=True)
"""


def main() -> None:
    for stack in STACKS:
        print(f"torch {stack.name}, {'nccl2' if stack.has_nccl2 else 'nccl'}:", flush=True)
        bare, text = ratios(CALL, 200, 30, 3, stack)
        print(f"  all_reduce of 4 floats: {bare * 1e6:.0f} us bare; {text}", flush=True)
        # The lab adds its own time to each kernel, so the kernels are shortened by what a first step has too much.
        first, _ = ratios(TENSOR_PARALLEL.format(nanoseconds=250_000), 1, 10, 1, stack)
        nanoseconds = max(int((2 * STEP - first) / 200 * 1e9), 1)
        bare, text = ratios(TENSOR_PARALLEL.format(nanoseconds=nanoseconds), 1, 60, 3, stack)
        print(f"  a step of 200 collectives: {bare * 1e3:.0f} ms bare; {text}", flush=True)
        subprocess.run([stack.python, "-c", PIN + START + FLOORS], check=True)


if __name__ == "__main__":
    main()
