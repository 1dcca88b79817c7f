from msgspec.structs import replace

from nccl_doctor.analysis.rules.mismatched_call import mismatched_call
from nccl_doctor.model import Wait
from tests.support.jobs import Gist, call, gist, is_silent, job, rank, verdict, waiting


def fifth_calls(*last):
    return job(*(rank(n, [call()] * 4 + [own], completed=4) for n, own in enumerate(last)))


def test_the_minority_is_at_fault():
    stuck = fifth_calls(call(), call(), call("all_gather"))
    assert gist(stuck) == Gist("mismatched-call", "collective-mismatch", "proven", [2])
    assert "called all_gather where the others called all_reduce" in verdict(stuck).summary


def test_the_culprits_line_is_that_of_its_call_even_if_only_one_sample_has_followed_it():
    odd = rank(2, [call()] * 4 + [call("all_gather", line=15)], completed=4)
    unawaited = replace(odd.ops[-1], wait=Wait.UNSEEN, waited_at=None, waited_on=None)
    odd = replace(odd, ops=[*odd.ops[:-1], unawaited], samples=odd.samples[-1:])
    found = verdict(job(*waiting(0, 1), odd))
    assert (found.culprits, found.sites[0].role, found.sites[0].line) == ([2], "now", 15)


def test_different_sizes_from_one_line_are_a_wrong_shape():
    found = verdict(fifth_calls(call(), call(), call(numel=8)))
    assert found.summary.endswith("called all_reduce with a different shape.")
    assert "pad" in found.fix


def test_different_sizes_from_different_lines_are_different_calls():
    found = verdict(fifth_calls(call(), call(), call(numel=1, line=15)))
    assert found.summary.endswith("at train.py:15, which paired with the others' all_reduce at train.py:10.")
    assert found.fix.startswith("Make every member call the same collectives in order")


def test_equal_calls_from_different_lines_are_no_mismatch():
    assert is_silent(mismatched_call, fifth_calls(call(), call(), call(line=15)))
