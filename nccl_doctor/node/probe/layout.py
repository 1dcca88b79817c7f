"""The format of the node-local files that a probe writes and the node agent reads.

Each process has these files, which differ only in their suffix:

- `.journal`: JSON lines, only ever appended to. It has rare events, and the values that records refer to by number.
- `.ring`: a memory-mapped file. In order, it has a header, a mark for each thread, a ring buffer with a record for each
  of the latest calls, older records that still matter, the counts of `transitions`, the latest waits of one CUDA
  stream for another, and the split sizes of the latest all_to_all calls.
- `.status`: JSON, replaced by the probe's thread. It has the Flight Recorder's counters, the process's stacks,
  and what its threads wait for outside torch.distributed.
- `.held`: faulthandler's dump of all stacks, if py-spy is not permitted and a thread has held the GIL for long.
- `.methods`: a memory-mapped file, only in a Ray actor. It says which of the actor's methods run and have run.
- `.timing`: a memory-mapped file with the times of the latest steps, and samples of where the main thread was.
- `.saved`: empty. The agent creates it once it has saved the end of this process's program in the run directory.

The probe uses these terms:

- A call's *signature* is what it asked for: operation, group, peer, dtype, shape and so on.
- A call's *path* is the stack that it was made from, without most frames of Python and torch.
- A *channel* is a sequence of calls that peers number alike: a group's collectives, or the sends or the receives
  between two ranks in one *lane*. A lane is a gloo tag or an NCCL communicator. A call's *seq* is its number in its
  channel.
- A call's *ticket* is its number in the Flight Recorder's status, which says how far the backend has got.
- A thread's *mark* is a number that changes whenever the thread makes a call, or begins or ends a wait.
- A *gap* is a kind of thing that the probe failed to record in this process.
"""

from __future__ import annotations

import struct

LOCAL_VARIABLE = "NCCL_DOCTOR_LOCAL"
# Lists the environment variables that the launcher set, and the user did not.
DEFAULTS_VARIABLE = "NCCL_DOCTOR_DEFAULTS"
# A rank sets this to its pid while it is in a world, so that its descendants know whose they are.
SPAWNER_VARIABLE = "NCCL_DOCTOR_SPAWNER"
# Carries the launcher's variables to the workers of a Ray cluster that was already running.
RAY_VARIABLE = "NCCL_DOCTOR_RAY"

# With "0", the probe neither times steps nor samples stacks.
STRAGGLERS_VARIABLE = "NCCL_DOCTOR_STRAGGLERS"

JOURNAL, RING, STATUS, HELD, SAVED = ".journal", ".ring", ".status", ".held", ".saved"
METHODS, TIMING = ".methods", ".timing"

NCCL_LOG = "nccl.%h.%p.log"  # The file name in the NCCL_DEBUG_FILE that the launcher sets.
SPY_WORKS = "spy-works"  # The agent creates this file once py-spy has succeeded on a process.
NODE_NAME = "node"  # This file holds the name of the agent's directory in the run directory.
LEAVE = "leave"  # The node's launcher creates this file to tell the agent to exit.

# The header: calls made, backward passes begun, backward passes running, when the probe's thread last ran, and gaps.
HEADER = struct.Struct("=QQQdQ")
FIELD = struct.Struct("=Q")
CLOCK = struct.Struct("=d")
CALLS_AT, STEPS_AT, BACKWARDS_AT, POLLED_AT, GAPS_AT = 0, 8, 16, 24, 32

# Each gap is one bit of the header. They are not in the journal, because that cannot grow on a full disk.
GAPS = ("fault", "unseen-calls", "graphs", "no-status", "no-reduce-op")
FAULT, UNSEEN_CALLS, GRAPHS, NO_STATUS, NO_REDUCE_OP = (1 << bit for bit in range(len(GAPS)))

# A thread's id, and its mark.
MARK = struct.Struct("=QQ")
MAIN_THREAD = 0

# The record of one call. Zero stands for "none", and times are in nanoseconds.
RECORD = struct.Struct("=19Q")
(
    INDEX, SEQ, TICKET, NUMEL, THREAD, BATCH, WAITED_AT, STEP,
    CALLED_AT, ENDED_AT, SIGNATURE, PATH, HANDLING, FAILURE, STATE, WAIT,
    STREAM, WAITED_ON, WAIT_NUMBER,
) = range(19)  # fmt: skip
DEFAULT_STREAM = 1

# One stream waits for another. The fields are the source stream, the number of the latest wait for a call on it, the
# stream that is now ordered after that wait, and the index of the next call.
JOIN = struct.Struct("=4Q")

THREAD_SLOTS = 128
RING_SLOTS = 2048
LATEST_SLOTS = 2048  # For the last call of each channel, once the ring buffer has overwritten it.
PINNED_SLOTS = 256  # For calls that are still waited for after the ring buffer has overwritten them.
TRANSITION_SLOTS = 4096  # If these fill up, some transitions have been lost, and the agent discards them all.
JOIN_SLOTS = 4096

# The split sizes of the latest all_to_all calls. The first word gives the number of words in a slot. A slot has the
# call's index, the group's size, the elements in a row, the elements sent to each member and those expected from each.
SPLIT_WORDS = 32768
MAX_SPLITS = 1024  # The sizes of a larger group are not recorded.

MARKS_AT = HEADER.size
RING_AT = MARKS_AT + THREAD_SLOTS * MARK.size
LATEST_AT = RING_AT + RING_SLOTS * RECORD.size
PINNED_AT = LATEST_AT + LATEST_SLOTS * RECORD.size
TRANSITIONS_AT = PINNED_AT + PINNED_SLOTS * RECORD.size
JOINS_AT = TRANSITIONS_AT + TRANSITION_SLOTS * FIELD.size
SPLITS_AT = JOINS_AT + JOIN_SLOTS * JOIN.size
SIZE = SPLITS_AT + SPLIT_WORDS * FIELD.size

# The strings are the values of the model's State and Wait.
STATES = ("called", "unknown", "completed", "failed")
CALLED, RETURNED, COMPLETED, FAILED = range(4)
WAITS = ("none", "unseen", "polled", "blocked", "asked")
NOT_WAITED, UNSEEN, POLLED, BLOCKED, ASKED = range(5)

# The words of the `.methods` file: the main thread's ids in Python and in the kernel, how many methods are running, the
# main thread's latest method, what that raised and when, and then how often each method has begun.
MAIN_IDENT, MAIN_TASK, RUNNING, METHOD, RAISED, RAISED_AT, COUNTS = range(7)
METHOD_SLOTS = 256
TRAINING = "<training function>"  # Ray Train's training function counts as a method of this name.
METHODS_SIZE = (COUNTS + METHOD_SLOTS) * FIELD.size

# The first words of the `.timing` file: how many rows and samples have been written, how often NCCL's status has been
# read, and how many of those readings found the GPU inside a collective. Ring buffers of rows and samples follow.
TIMING_HEADER = struct.Struct("=4Q")
ROWS_WRITTEN, SAMPLES_WRITTEN, READINGS, IN_COLLECTIVE = range(4)
SEGMENTS = LOADING, AFTER_BATCH, AFTER_FORWARD, IN_BACKWARD, AFTER_BACKWARD, AFTER_UPDATE = range(6)
# A row has totals at the end of a step: the time, the steps, the event that ends a step, and the time in each segment
# without its waits for calls.
ROW = struct.Struct(f"={3 + len(SEGMENTS)}Q")
# A sample has its time, the time that it stands for, its segment, the time since that began, and its place's number.
SAMPLE = struct.Struct("=5Q")
ROW_SLOTS = SAMPLE_SLOTS = 256
ROWS_AT = TIMING_HEADER.size
SAMPLES_AT = ROWS_AT + ROW_SLOTS * ROW.size
TIMING_SIZE = SAMPLES_AT + SAMPLE_SLOTS * SAMPLE.size
# What a sampled stack is doing. If several apply, the first counts. All but "call" are values of the model's Activity.
ACTIVITIES = ("gc", "call", "compile", "checkpoint", "loader", "backward", "forward", "optimizer", "code")
GC, CALL, COMPILE, CHECKPOINT, LOADER, BACKWARD, FORWARD, OPTIMIZER, CODE = range(len(ACTIVITIES))
SEGMENT_ACTIVITIES = {LOADING: LOADER, IN_BACKWARD: BACKWARD}  # In any other segment, only the stack says.
