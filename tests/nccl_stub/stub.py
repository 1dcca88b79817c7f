"""Joins a world on the stub backend, and stands in for NCCL's Flight Recorder."""

import json
import threading

import torch
import torch.distributed as dist
from stub_backend import Stub

_backends = []
_status = {}
cuda = {"is_capturing": False, "stream": 0}


def _create(store, rank, size, timeout):
    _backends.append(Stub(rank, size))
    return _backends[-1]


def join():
    torch._C._cuda_isCurrentStreamCapturing = lambda: cuda["is_capturing"]
    torch._C._cuda_getCurrentRawStream = lambda index: cuda["stream"]
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: json.dumps(_status).encode()
    dist.Backend.register_backend("stub", _create, devices=["cpu"])
    dist.init_process_group("stub")
    return dist.get_rank()


def report(enqueued, completed):
    _status["pg_status"] = {
        "0": {"last_enqueued_collective": str(enqueued), "last_completed_collective": str(completed)}
    }


def block_on_device(finished):
    """As `.item()` does once the device has finished only so many of the works enqueued."""
    tickets = _backends[0].tickets
    report(tickets[-1], tickets[finished - 1])
    threading.Event().wait()
