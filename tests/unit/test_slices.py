"""How the agent cuts a rank's `.timing` file into slices of whole steps."""

import tracemalloc
from types import SimpleNamespace

import pytest

from nccl_doctor.node.agent.timing.places import Place
from nccl_doctor.node.agent.timing.slices import WARM_UP, SliceReader
from nccl_doctor.node.probe import layout

PLACES = {1: Place(layout.CODE, ("train.py", 10, "generate")), 2: Place(layout.CODE, ("train.py", 20, "score"))}
TICK = 40_000_000


class Rank:
    """Writes the file as the probe does, and has the agent read it."""

    def __init__(self, path):
        self._path, self._data = path, bytearray(layout.TIMING_SIZE)
        self._now = self._began = self._rows = self._samples = 0
        self.reader = SliceReader(str(path), SimpleNamespace(get=lambda number, _: PLACES[number]))
        self.end_step()

    def work(self, place, seconds):
        for _ in range(seconds // 4):
            for _ in range(100):
                self._now += TICK
                at = layout.SAMPLES_AT + self._samples % layout.SAMPLE_SLOTS * layout.SAMPLE.size
                layout.SAMPLE.pack_into(self._data, at, self._now, TICK, layout.LOADING, self._now - self._began, place)
                self._samples += 1
            self._read()

    def end_step(self):
        at = layout.ROWS_AT + self._rows * layout.ROW.size
        layout.ROW.pack_into(self._data, at, self._now, WARM_UP + self._rows, 0, self._now, 0, 0, 0, 0, 0)
        self._rows, self._began = self._rows + 1, self._now
        self._read()

    def _read(self):
        layout.TIMING_HEADER.pack_into(self._data, 0, self._rows, self._samples, 0, 0)
        self._path.write_bytes(self._data)
        self.reader.read(has_gpu=False)


@pytest.mark.parametrize("seconds", [4, 40, 800])
def test_all_of_a_step_counts_however_long_it_is(tmp_path, seconds):
    rank = Rank(tmp_path / "rank.timing")
    for _ in range(2):
        rank.work(1, seconds)
        rank.work(2, 2 * seconds)
        rank.end_step()

    early, late = ((layout.LOADING, place) for place in PLACES.values())
    assert len(rank.reader.slices) == 2
    for step in rank.reader.slices:
        assert step.weights == pytest.approx({early: seconds, late: 2 * seconds})
        assert step.since[early] / seconds == pytest.approx(seconds / 2, abs=0.03)
        assert step.since[late] / (2 * seconds) == pytest.approx(2 * seconds, abs=0.03)


def test_a_step_that_never_ends_does_not_fill_the_memory(tmp_path):
    rank = Rank(tmp_path / "rank.timing")
    tracemalloc.start()
    try:
        rank.work(1, 800)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200_000
