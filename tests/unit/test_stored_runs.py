"""Run directories of each stored format still open, also with evidence missing."""

import json
import shutil

import pytest

from tests.support.harness import FIXTURES, analyze


def verdict_of(*paths):
    return json.loads(analyze(*paths, "--json").stdout)


@pytest.mark.parametrize(
    ("name", "kind", "culprits", "hosts"),
    [
        ("format-2/frozen", "rank-frozen", [2, 3], ["node2"]),
        ("format-2/attached", "missing-rank", [2], ["node2"]),
        ("format-2/unshared", "collective-mismatch", [3], ["node2"]),
        ("format-2/trail", "uneven-steps", [1], ["gpu-a01"]),
        ("format-2/consoles", "collective-mismatch", [3], ["node2"]),
    ],
)
def test_format_2_opens_whole_and_from_an_archive(tmp_path, name, kind, culprits, hosts):
    archive = shutil.make_archive(str(tmp_path / "packed"), "gztar", FIXTURES / name, ".")
    for verdict in (verdict_of(FIXTURES / name), verdict_of(archive)):
        assert (verdict["kind"], verdict["culprits"], verdict["hosts"]) == (kind, culprits, hosts)
        assert (verdict["suspects"], verdict["attempts"]) == ([], [])
        assert [note for note in verdict["notes"] if not note.startswith("The samples span")] == []


def test_format_3_opens_with_what_the_probe_could_not_see():
    verdict = verdict_of(FIXTURES / "format-3")
    assert (verdict["kind"], verdict["culprits"], verdict["suspects"]) == ("inconclusive", [], [0, 1, 2])
    assert [site["line"] for site in verdict["sites"]] == [12, 10, 12]
    assert "On torch 2.1.2" in verdict["why"]
    assert any("no Flight Recorder status" in note for note in verdict["notes"])


def test_format_4_opens_with_the_order_between_its_streams():
    verdict = verdict_of(FIXTURES / "format-4")
    assert (verdict["kind"], verdict["confidence"], verdict["culprits"]) == ("group-order", "proven", [3])
    assert [site["line"] for site in verdict["sites"]] == [21]


def test_format_5_opens_with_its_locks():
    verdict = verdict_of(FIXTURES / "format-5")
    assert (verdict["findings"][0]["rule"], verdict["blame"], verdict["culprits"]) == ("lock-deadlock", "certain", [2])
    assert "/job/cache.lock" in verdict["why"]


def test_format_6_opens_with_its_gpus():
    verdict = verdict_of(FIXTURES / "format-6")
    assert (verdict["findings"][0]["rule"], verdict["cause"], verdict["culprits"]) == ("gpu-fault", "machine", [1])
    assert verdict["summary"].endswith("since the job began, asks for a reset and has logged Xid 48.")


def test_format_7_opens_with_its_worlds():
    verdict = verdict_of(FIXTURES / "format-7")
    assert (verdict["kind"], verdict["culprits"], verdict["findings"][0]["world"]) == ("missing-rank", [1], 1)
    assert [world["size"] for world in verdict["worlds"]] == [2, 2]
    assert "group weights across worlds 1-2" in verdict["summary"]


def test_format_7_opens_with_its_straggler():
    verdict = verdict_of(FIXTURES / "format-7-straggler")
    assert (verdict["kind"], verdict["culprits"]) == ("healthy", [])
    assert [(one["rank"], one["host"], one["file"]) for one in verdict["stragglers"]] == [
        (1, "gpu-a01", "/job/slow_job.py")
    ]


def test_a_console_with_a_line_lost_is_named_and_its_ranks_are_not_blamed(tmp_path):
    shutil.copytree(FIXTURES / "format-2/consoles", tmp_path, dirs_exist_ok=True)
    lines = (tmp_path / "node2.log").read_text().splitlines(keepends=True)
    (tmp_path / "node2.log").write_text("".join(line for line in lines if " 2/" not in line))
    verdict = verdict_of(tmp_path)
    assert (verdict["kind"], verdict["culprits"], verdict["suspects"]) == ("inconclusive", [], [])
    assert "node2.log has `nccl-doctor: evidence` lines of which some are missing" in " ".join(verdict["notes"])


def test_a_stale_snapshot_gets_no_rank_blamed(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/unshared/node1", tmp_path / "run")
    shutil.copytree(FIXTURES / "format-2/unshared/node2/nodes/node2", run / "nodes/node2")
    (run / "nodes/node2/deaths.json").unlink(missing_ok=True)
    path, wanted = run / "nodes/node2/snapshot.json", json.loads((run / "outcome.json").read_text())["request"]
    for request, culprits in ((wanted, [3]), (wanted - 1, [])):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"request": request}))
        assert verdict_of(run)["culprits"] == culprits
