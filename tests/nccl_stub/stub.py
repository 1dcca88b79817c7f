"""Joins a world on the stub backend, and stands in for NCCL's Flight Recorder."""

import json
import threading

import torch
import torch.distributed as dist
from stub_backend import Stub

_backends = []


def _create(store, rank, size, timeout):
    _backends.append(Stub(rank, size))
    return _backends[-1]


def join():
    dist.Backend.register_backend("stub", _create, devices=["cpu"])
    dist.init_process_group("stub")
    return dist.get_rank()


def block_on_device(finished):
    """As `.item()` does once the device has finished only so many of the works enqueued."""
    tickets = _backends[0].tickets
    status = {
        "last_enqueued_collective": str(tickets[-1]),
        "last_completed_collective": str(tickets[finished - 1]),
    }
    dump = json.dumps({"pg_status": {"0": status}}).encode()
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: dump
    threading.Event().wait()
