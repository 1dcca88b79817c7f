"""The node-local files that a probe writes and the node's agent reads.

A process's files share one stem:

- `.journal`: JSON lines, appended to. Rare facts, and the values that records refer to by number.
- `.ring`: memory-mapped. A header, a mark per thread, the latest calls, older calls that still matter,
  then how often each turn of the trail was taken.
- `.status`: JSON, replaced by the probe's thread. Flight Recorder counters and the process's own stacks.
- `.held`: faulthandler's dump of all stacks, where py-spy is refused and a thread has held the GIL for long.
"""

from __future__ import annotations

import struct

LOCAL_VARIABLE = "NCCL_DOCTOR_LOCAL"

JOURNAL, RING, STATUS, HELD = ".journal", ".ring", ".status", ".held"

SPY_WORKS = "spy-works"  # The agent makes this file once py-spy has read a process.
NODE_NAME = "node"  # Holds the name of the agent's directory in the run directory.
LEAVE = "leave"  # The node's launcher makes this file to send its agent away.

# Calls made, backward passes begun, backward passes running, when the probe's thread last ran.
HEADER = struct.Struct("<QQQd")
FIELD = struct.Struct("<Q")
CLOCK = struct.Struct("<d")
CALLS_AT, STEPS_AT, BACKWARDS_AT, POLLED_AT = 0, 8, 16, 24

# A thread, and a number that changes whenever it makes a call, or begins or ends a wait.
MARK = struct.Struct("<QQ")
MAIN_THREAD = 0

# index, seq, ticket, numel, thread, batch, waited_at, step, called_at, ended_at,
# signature, path, handling, failure, state, wait. Zero stands for "none".
RECORD = struct.Struct("<8Q2d4I2B6x")

THREAD_SLOTS = 32
RING_SLOTS = 2048
LATEST_SLOTS = 2048  # The last call of each channel, once the ring has dropped it.
PINNED_SLOTS = 256  # Calls that are waited for after the ring has dropped them.
TRAIL_SLOTS = 4096  # A trail that fills these has lost turns, and is of no use.

MARKS_AT = HEADER.size
RING_AT = MARKS_AT + THREAD_SLOTS * MARK.size
LATEST_AT = RING_AT + RING_SLOTS * RECORD.size
PINNED_AT = LATEST_AT + LATEST_SLOTS * RECORD.size
TRAIL_AT = PINNED_AT + PINNED_SLOTS * RECORD.size
SIZE = TRAIL_AT + TRAIL_SLOTS * FIELD.size

# These spell the values of the model's State and Wait.
STATES = ("called", "unknown", "completed", "failed")
CALLED, RETURNED, COMPLETED, FAILED = range(4)
WAITS = ("none", "unseen", "polled", "blocked", "asked")
NOT_WAITED, UNSEEN, POLLED, BLOCKED, ASKED = range(5)
