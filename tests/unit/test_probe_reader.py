"""The agent reads a ring buffer that the probe goes on writing."""

import json
import os

from nccl_doctor.node.agent.probe_reader import Probed
from nccl_doctor.node.probe import layout
from nccl_doctor.node.probe.ring import Record, Ring


def test_a_call_made_after_the_last_tick_ends_only_its_own_threads_quiet_time(tmp_path):
    journal = tmp_path / f"{os.getpid()}-0{layout.JOURNAL}"
    journal.write_text(json.dumps({"fact": "value", "sort": "signature", "number": 1, "value": {}}) + "\n")
    ring, process = Ring(str(journal.with_suffix(""))), Probed(journal)

    def call_in(thread):
        ring.add(Record(), None, signature=1, numel=4, path=1, thread=thread, step=0)

    call_in(0)
    call_in(7)
    process.tick()
    process.quiet = {0: 40.0, 7: 40.0}
    call_in(0)
    call_in(9)
    assert len(process.read_calls()) == 4
    assert process.quiet == {0: 0.0, 7: 40.0, 9: 0.0}
