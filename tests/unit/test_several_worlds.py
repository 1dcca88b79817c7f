"""Which worlds are judged together, who is a member of a group made by hand, and how the ranks are then named."""

import pytest
from msgspec.structs import replace

from nccl_doctor.analysis import examine
from nccl_doctor.analysis.worlds.meetings import meetings
from nccl_doctor.model import HANDMADE, Ending, Failure, Frame, Group, Membership, Outcome, name_in_worlds
from nccl_doctor.report.text import render
from nccl_doctor.views import Survey
from tests.support.jobs import ECC, asleep, at, call, exited, gpu, job, joining, node, rank, waiting

SYNC = Group("sync", "", range(2), desc=HANDMADE)


def world(*processes, start=0.0, **fields):
    built = job(*(replace(process, started=start, seen_at=50.0) for process in processes), **fields)
    built.groups["sync"] = SYNC
    return built


def member(process, number, store="29600", times=1):
    groups = [*process.groups, "sync"]
    return replace(process, memberships=[Membership("sync", store, number)] * times, groups=groups)


def healthy(number, **fields):
    return rank(number, [call()] * 4, "model(batch)", completed=4, **{"waited": 0.1} | fields)


def hung(**fields):
    return world(*waiting(0, 1), asleep(2), **fields)


def verdict_of(*jobs):
    return examine(list(jobs))[0].verdict


def members(*jobs):
    return [{n: (jobs.index(m.job), m.process.rank) for n, m in met.members.items()} for met in meetings(jobs)]


def test_a_job_of_one_world_names_none():
    verdict = verdict_of(hung())
    assert (verdict.worlds, verdict.findings[0].world, "of world" in verdict.summary) == ([], None, False)


def test_a_culprit_has_the_number_of_its_own_world():
    verdict = verdict_of(world(healthy(0), healthy(1)), hung())
    assert (verdict.culprits, verdict.findings[0].world, verdict.sites[0].world) == ([2], 2, 2)
    assert verdict.summary.startswith("Stall: rank 2 of world 2 (")


def test_culprits_of_two_worlds_get_a_finding_each_and_one_sentence():
    found, graph = examine([hung(), world(*waiting(0, 2), asleep(1))])
    assert [(one.world, one.culprits) for one in found.verdict.findings] == [(1, [2]), (2, [1])]
    assert "Also" not in render(found.verdict).plain
    assert Survey(found.verdict, graph).blamed == [2, 4]


def test_many_small_worlds_share_a_row():
    text = render(verdict_of(hung(), *(world(healthy(0)) for _ in range(200)))).plain
    assert "rank 0 of worlds 2-201" in text
    assert len(text.splitlines()) < 20


def test_worlds_with_other_sizes_and_addresses_have_no_wrong_settings():
    starting = world(*(joining(number, world_size=3, address="node:2") for number in (0, 1)), size=3, launched=3)
    verdict = verdict_of(world(*(healthy(number, world_size=2, address="node:1") for number in (0, 1))), starting)
    assert [(one.rule, one.world, one.culprits) for one in verdict.findings] == [("missing-rank", 2, [2])]


def test_a_gpu_that_two_worlds_use_is_named_with_the_ranks_of_both():
    first = world(*waiting(0, 1), machines=[node(gpus=(gpu(0), gpu(1, ECC)))])
    second = world(*waiting(0, 1), machines=[node(gpus=(gpu(0), gpu(1, ECC)))])
    assert "GPU 1 of node (rank 1 of worlds 1-2)" in verdict_of(first, second).summary


@pytest.mark.parametrize(("started", "is_counted"), [(0.0, True), (5.0, False)], ids=["beside it", "after it"])
def test_a_world_that_crashed_counts_only_for_those_that_ran_beside_it(started, is_counted):
    crashed = world(exited(healthy(0), 1, Failure("KeyError", "'a'", at(3))))
    verdict = verdict_of(crashed, hung(start=started))
    assert (verdict.culprits, bool(verdict.worlds)) == ([2], is_counted)


def test_an_engine_that_was_ended_long_ago_is_not_blamed_for_a_later_crash():
    engine = world(exited(healthy(0), -15))
    trained = [replace(op, called_at=10.0 * op.index, step=op.index) for op in healthy(0).ops]
    crashed = exited(replace(healthy(0), ops=trained, steps=5), 1, Failure("KeyError", "'a'", at(3)))
    jobs = [world(replace(crashed, ending=Ending(45.0, 1))), engine]
    for one in jobs:
        one.outcome = Outcome("exited", 1)
    assert "KeyError" in verdict_of(*jobs).summary


def test_a_wait_for_a_world_that_is_at_work_is_reported_late():
    receiving = (Frame("/usr/lib/python3.11/socket.py", 7, "readinto", "runtime"), *at(20, "post(url)"))
    client = asleep(2)
    client.samples = [replace(s, stacks=(replace(s.stacks[0], frames=receiving),)) for s in client.samples]
    found = examine([world(*waiting(0, 1), client), world(healthy(0))])[0]
    assert (found.verdict.kind, found.due_in) == ("healthy", 540.0)


def test_a_group_within_each_world_does_not_join_them():
    jobs = [world(member(healthy(0), 0), member(healthy(1), 1)) for _ in range(2)]
    assert members(*jobs) == [{0: (0, 0), 1: (0, 1)}, {0: (1, 0), 1: (1, 1)}]


def test_one_port_on_two_hosts_is_two_stores():
    jobs = [world(*(member(healthy(r, host=f"node{r}"), number) for r in (0, 1))) for number in (0, 1)]
    assert members(*jobs) == [{0: (0, 0), 1: (1, 0)}, {0: (0, 1), 1: (1, 1)}]


def test_processes_that_claim_one_place_are_matched_with_nobody():
    jobs = [world(member(healthy(0), number)) for number in (0, 1, 1)]
    assert members(*jobs) == [{0: (0, 0)}, {1: (1, 0)}, {1: (2, 0)}]


def test_an_engine_that_was_replaced_has_the_earlier_group():
    trainer = world(member(healthy(0), 0, times=2))
    old, new = world(exited(member(healthy(0), 1))), world(member(healthy(0), 1))
    assert members(trainer, old, new) == [{0: (0, 0), 1: (2, 0)}, {0: (0, 0), 1: (1, 0)}]


def test_ranks_are_named_by_world():
    assert name_in_worlds({1: [0, 1], 2: [3], 4: [3]}) == "ranks 0-1 of world 1 and rank 3 of worlds 2,4"
    assert name_in_worlds({None: [2]}) == "rank 2"
