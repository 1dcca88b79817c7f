"""Reads sampled stacks: which line a thread is on, whether it moves, and what it may be waiting for."""

import re
from collections.abc import Iterable, Sequence

from ... import frameworks
from ...model import MAIN_THREAD, Frame, Process, Sample, Stack

# Functions of torch that wait for operations in native code. The probe sees the calls, but not these waits.
_NATIVE_WAITS = {
    "_engine_run_backward", "wait_tensor", "trigger_wait", "_rebuild_buckets", "_pre_forward", "wait",
    "_verify_param_shape_across_processes", "_sync_params_and_buffers", "_distributed_broadcast_coalesced",
}  # fmt: skip
_DEVICE_READ = re.compile(r"\.(item|cpu|tolist|numpy|nonzero)\(|synchronize\(")
_DEVICE_SYNC = re.compile(r"(cuda|accelerator)\.(synchronize|empty_cache)\(|_cuda_(synchronize|emptyCache)\(")
_HOST_FILE = re.compile(r"/utils/data/|torch/serialization|torch/_inductor/|cpp_extension|file_baton|^<frozen import")
_HOST_SOURCE = re.compile(r"\bsleep\(|\binput\(|\bopen\(|\.acquire\(")
_STORE_WAIT = re.compile(r"store\.(wait|get)\(")
_GENERATED = re.compile(frameworks.GENERATED)
_THREADING = re.compile(r"/(threading|queue|concurrent/futures/(thread|_base))\.py$")
# The functions of Ray Train that return only once every worker has called them.
_TRAIN_BARRIERS = {
    "_sync_checkpoint_dir_name_across_ranks": "ray.train.report",
    "barrier": "ray.train.collective.barrier",
    "broadcast_from_rank_zero": "ray.train.collective.broadcast_from_rank_zero",
}
_BUSY = 0.1  # A thread that uses more than this share of one core is busy.


def place(frames: Iterable[Frame]) -> Frame | None:
    """The frame to show for a stack: the innermost in user code or, failing that, in a package other than torch."""
    shown = [frame for frame in frames if frame.origin != "runtime"]
    # A compiled function's frame stays on its `def` or decorator line while it runs, so its caller says more.
    shown = [frame for frame in shown if not frame.source.startswith(("@", "def "))] or shown
    return next((frame for frame in shown if frame.origin == "user"), shown[0] if shown else None)


def loops(path: Iterable[Frame]) -> frozenset[tuple[str, int]] | None:
    """The file and first line of each loop that a stack is inside, or None if the source was not readable."""
    known = [frame for frame in path if frame.loops is not None]
    return frozenset((frame.file, line) for frame in known for line in frame.loops or ()) if known else None


def comes_before(first: Sequence[Frame], second: Sequence[Frame]) -> bool:
    """Whether the first stack is on an earlier line than the second, in the outermost function where they differ."""
    for mine, theirs in zip(reversed(first), reversed(second), strict=False):
        if mine != theirs:
            return (mine.file, mine.function) == (theirs.file, theirs.function) and mine.line < theirs.line
    return False


def distributed_call(frames: Sequence[Frame]) -> str:
    """The function of torch.distributed that these frames are inside, or an empty string."""
    inside = [f.function for f in frames if f.file.endswith("distributed_c10d.py") and f.function != "wrapper"]
    return inside[-1] if inside else ""


def is_in_backward(frames: Sequence[Frame]) -> bool:
    """Whether the thread is inside autograd's engine, which is where DDP waits for its all_reduces."""
    return bool(frames) and frames[0].origin == "runtime" and frames[0].function in ("_engine_run_backward", "backward")


def is_host_work(frames: Sequence[Frame]) -> bool:
    """Whether the thread is sleeping, loading data, compiling, or anywhere in the standard library."""
    if not frames:
        return False
    top = frames[0]
    in_standard_library = top.origin == "runtime" and not re.search(r"torch|jax", top.file)
    return (
        in_standard_library or bool(_HOST_SOURCE.search(top.source)) or any(_HOST_FILE.search(f.file) for f in frames)
    )


def is_threading(frame: Frame) -> bool:
    return frame.origin == "runtime" and _THREADING.search(frame.file) is not None


def is_idle(frames: Sequence[Frame]) -> bool:
    """Whether the thread waits for another thread of its process, as for an Event, a Queue or a pool's next task."""
    return bool(frames) and is_threading(frames[0]) and frames[0].function != "run"


def stack_of(sample: Sample, thread: int = MAIN_THREAD) -> Stack | None:
    return next((stack for stack in sample.stacks if stack.thread == thread), None)


class ThreadView:
    """The samples of one thread that were taken since its latest call."""

    def __init__(self, process: Process, thread: int = MAIN_THREAD) -> None:
        latest = next((op.index for op in reversed(process.ops) if op.call.thread == thread), 0)
        self.samples = [sample for sample in process.samples if sample.calls >= latest]
        self.stacks = [stack.frames for sample in self.samples if (stack := stack_of(sample, thread))]
        self.frames = self.stacks[-1] if self.stacks else ()

    @property
    def is_still(self) -> bool:
        """The last two stacks are equal. With fewer than two, a thread is neither still nor moving."""
        return len(self.stacks) >= 2 and self.stacks[-1] == self.stacks[-2]

    @property
    def is_moving(self) -> bool:
        return len(self.stacks) >= 2 and not self.is_still

    @property
    def is_busy(self) -> bool:
        if len(self.samples) < 2:
            return False
        before, after = self.samples[-2:]
        return after.cpu - before.cpu > _BUSY * min(after.time - before.time, 1.0)

    @property
    def is_importing(self) -> bool:
        importing = any(frame.file.startswith("<frozen importlib") for stack in self.stacks for frame in stack)
        return importing and (self.is_moving or self.is_busy)

    @property
    def is_in_loader(self) -> bool:
        return any("/utils/data/" in frame.file and frame.origin == "runtime" for frame in self.frames)

    @property
    def waits_natively(self) -> bool:
        """The thread is on a line that may be waiting for an operation in native code."""
        if not self.frames:
            return False
        top = self.frames[0]
        if top.origin != "runtime":
            return ".wait(" in top.source
        in_known_wait = top.function in _NATIVE_WAITS and "/torch/" in top.file
        in_compiled_code = top.file.endswith("/torch/_ops.py") or _GENERATED.search(top.file) is not None
        return "wait_tensor" in top.source or in_known_wait or in_compiled_code

    @property
    def reads_device(self) -> bool:
        """The thread stays on a line that waits for a result from the device, such as `.item()` or a tensor's repr."""
        if not (self.is_still and self.frames):
            return False
        return bool(_DEVICE_READ.search(self.frames[0].source)) or self.frames[0].file.endswith("torch/_tensor_str.py")

    @property
    def synchronises_stream(self) -> bool:
        return bool(self.frames) and "synchronize(" in self.frames[0].source

    @property
    def awaits_device(self) -> bool:
        """The thread is waiting for the device. On a GPU it spins meanwhile, so it looks busy."""
        return self.reads_device or self.synchronises_device

    @property
    def is_on_host(self) -> bool:
        """The stacks show that the thread is not waiting for a device."""
        return self.is_moving or is_host_work(self.frames)

    @property
    def may_await_device(self) -> bool:
        """The thread may be waiting for the device. Any call into torch does, once the launch queue is full."""
        in_torch = self.is_still and bool(self.frames) and "/torch/" in self.frames[0].file
        return self.awaits_device or (in_torch and not self.is_in_loader and "serialization" not in self.frames[0].file)

    @property
    def synchronises_device(self) -> bool:
        """The thread stays in a call that waits for all streams, such as `torch.cuda.synchronize()`."""
        return self.is_still and any(_DEVICE_SYNC.search(frame.source) for frame in self.frames[:2])

    @property
    def awaits_ray_task(self) -> bool:
        top = self.frames[:1]
        return any(frame.function == "main_loop" and frame.file.endswith("/ray/_private/worker.py") for frame in top)

    @property
    def train_barrier(self) -> str:
        """The function of Ray Train in which the thread stays waiting for the other workers, if any."""
        if not self.is_still or not any(frame.function == "get_objects" for frame in self.frames[:2]):
            return ""
        of_train = (frame.function for frame in self.frames if "/ray/train/" in frame.file)
        return _TRAIN_BARRIERS.get(next(of_train, ""), "")

    @property
    def waits_on_store(self) -> bool:
        return bool(self.frames and _STORE_WAIT.search(self.frames[0].source))


def gil_holder(process: Process) -> Stack | None:
    """The thread that held the GIL in both samples while the probe's own thread could not run."""
    if not process.unresponsive or len(process.samples) < 2:
        return None
    first, last = (_stack_with_gil(sample) for sample in process.samples[-2:])
    return last if first and last and first.thread == last.thread else None


def _stack_with_gil(sample: Sample) -> Stack | None:
    return next((stack for stack in sample.stacks if stack.holds_gil), None)


def worker_place(worker: Process) -> Frame | None:
    """A DataLoader worker's line in the user's code. An idle worker has none."""
    return place(ThreadView(worker).frames)
