"""Measures what the probe adds on the host to a call of each NCCL backend, and to a tensor-parallel step.

It runs in the GPU lab: torch's side of a call is real, but CUDA and NCCL are stand-ins.
"""

from benchmarks.probe_cost import ratios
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


if __name__ == "__main__":
    main()
