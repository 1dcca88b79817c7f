from msgspec.structs import replace

from nccl_doctor.analysis.worlds.join import join
from nccl_doctor.analysis.worlds.meetings import meetings
from nccl_doctor.model import HANDMADE, Counters, Group, Membership
from tests.support.jobs import SLEEP, Gist, call, gist, job, rank


def in_group_made_by_hand(calls, completed, peer_number=None):
    """Rank 0 waits in its last call on a group of two. Rank 1 sleeps, and is the other member if it has a number."""
    waiter = rank(0, [call(group="sync")] * calls, counters=[Counters("sync", "nccl", calls, completed, calls)])
    processes = [waiter, rank(1, [], SLEEP)]
    for at, number in enumerate([0, peer_number]):
        if number is not None:
            own = [Membership("sync", "29600", number)]
            processes[at] = replace(processes[at], groups=["world", "sync"], memberships=own)
    built = job(*processes)
    built.groups["sync"] = Group("sync", "", range(2), desc=HANDMADE)
    return join([built], meetings([built]))


def test_a_member_outside_the_job_leaves_every_rank_unblamed():
    assert gist(in_group_made_by_hand(5, 4)) == Gist("unknown-member", "inconclusive", "unknown")


def test_at_the_first_call_a_free_rank_may_be_that_member():
    assert gist(in_group_made_by_hand(1, 0)) == Gist("unknown-member", "inconclusive", "unknown", [], [1])


def test_a_known_member_is_simply_missing():
    assert gist(in_group_made_by_hand(1, 0, peer_number=1)) == Gist("missing-rank", "missing-rank", "likely", [1])
